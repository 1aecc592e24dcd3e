#include "ir/interpreter/machine.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "ir/evaluate.hpp"
#include "ir/reduction.hpp"
#include "kiln/error.hpp"

namespace kiln::ir::interpreter {
namespace {

bool any(const std::vector<bool>& mask) {
  return std::find(mask.begin(), mask.end(), true) != mask.end();
}

/// The stride, or 0 along an axis that repeats or is not there.
std::int64_t step_along(const BoundArgument& view, std::size_t axis) {
  const bool moves = view.is_present && axis < view.shape.size() && view.shape[axis] != 1;
  return moves ? view.strides[axis] : 0;
}

}  // namespace

Machine::Machine(const Kernel& kernel, const Dependences& dependences, const BoundMember& member,
                 bool is_last, const PrintSink& print, Poll poll)
    : kernel_(kernel),
      dependences_(dependences),
      member_(member),
      is_last_(is_last),
      print_(print),
      poll_(poll),
      memory_(kernel, member),
      values_(kernel.values.size(), Lanes{{0}}) {
  for (std::size_t i = 0; i < member.arguments.size(); ++i) {
    values_[kernel.parameters[i].value].bits = {member.arguments[i].bits};
  }
  for (std::size_t i = 0; i < member.dimensions.size(); ++i) {
    values_[kernel.dimensions[i].value].bits = {static_cast<std::uint64_t>(member.dimensions[i])};
  }
  // A tiled kernel comes here specialized, and asks for strides in place of `is_expanded`.
  for (const Input& input : kernel.inputs) {
    if (input.kind != Input::Kind::stride || input.index >= std::ssize(member.arguments)) continue;
    const std::int64_t stride = step_along(member.arguments[input.index], input.axis);
    values_[input.value].bits = {static_cast<std::uint64_t>(stride)};
  }
}

Scalar Machine::scalar(Value value, std::size_t lane) const {
  return {dtype(value), values_[value][lane]};
}

std::size_t Machine::width_of(std::span<const Value> values) const {
  std::size_t width = 1;
  for (const Value value : values) width = std::max(width, values_[value].bits.size());
  return width;
}

void Machine::execute(const Op& op) {
  if (poll_ != nullptr) poll_();
  if (is_in_grid() && execute_on_tiles(op)) return;
  const auto give = [&](std::uint64_t bits) { values_[op.result()].bits = {bits}; };
  switch (op.code) {
    case Opcode::constant: return give(op.literal.bits);
    case Opcode::same_type: return give(dtype(op.types[0]) == dtype(op.types[1]) ? 1 : 0);
    case Opcode::present: return give(member_.arguments[op.parameter].is_present ? 1 : 0);
    case Opcode::has_aligned_rows:
    case Opcode::is_column_major: return give(0);
    case Opcode::is_expanded:
      return give(step_along(member_.arguments[op.parameter], op.literal.bits) == 0 ? 1 : 0);
    case Opcode::load:
    case Opcode::store: return access(op);
    case Opcode::read:
    case Opcode::write:
    case Opcode::stream_read:
    case Opcode::stream_write: return access_address(op);
    case Opcode::barrier: return;
    case Opcode::require:
    case Opcode::assertion:
    case Opcode::print: return report(op);
    case Opcode::branch: return branch(op);
    case Opcode::loop: return loop(op);
    case Opcode::scratch: {
      std::vector<std::int64_t> shape;
      shape.reserve(op.operands.size());
      for (const Value size : op.operands)
        shape.push_back(static_cast<std::int64_t>(values_[size][0]));
      return memory_.allocate_scratch(op, std::move(shape));
    }
    default: return compute(op);
  }
}

void Machine::compute(const Op& op) {
  std::vector<std::uint64_t>& result = values_[op.result()].bits;
  if (is_block_reduction(op.code)) {
    const auto size = static_cast<std::size_t>(stage_->block_size);
    result.resize(active_.size());
    for (std::size_t lane = 0; lane < result.size(); ++lane) {
      result[lane] = lane % size == 0 ? reduce(combiner_of(op.code), op.operands[0], lane, size)
                                      : result[lane - 1];
    }
    return;
  }
  const Evaluator evaluate = evaluator(op.code, dtype(op.operands.back()), dtype(op.result()));
  const Lanes& a = values_[op.operands.front()];
  const Lanes& b = values_[op.operands[op.operands.size() / 2]];
  const Lanes& c = values_[op.operands.back()];
  result.resize(width_of(op.operands));
  for (std::size_t lane = 0; lane < result.size(); ++lane) {
    result[lane] = evaluate(a[lane], b[lane], c[lane]);
  }
}

std::uint64_t Machine::reduce(Opcode combiner, Value value, std::size_t first,
                              std::size_t size) const {
  std::vector<std::uint64_t> leaves(size, identity_of(combiner, dtype(value)).bits);
  for (std::size_t i = 0; i < size && first + i < active_.size(); ++i) {
    leaves[i] = values_[value][first + i];
  }
  return join_in_pairs(evaluator(combiner, dtype(value), dtype(value)), leaves);
}

void Machine::access(const Op& op) {
  const bool is_store = op.code == Opcode::store;
  if (is_store && !op.is_atomic && !kernel_.parameters[op.parameter].per_member && !is_last_)
    return;
  const std::span<const Value> operands = indices_of(op);
  const bool is_per_element = (dependences_.of_all(operands) | control_).on(Dependence::element);
  // Folding a constant can leave a store uniform in a stage that has no blocks.
  const std::int64_t sharers =
      is_per_element || stage_ == nullptr ? 1 : std::max<std::int64_t>(stage_->block_size, 1);
  std::vector<std::uint64_t> loaded(op.results.empty() ? 0 : active_.size());
  std::vector<WideInt> indices(operands.size());
  for (std::size_t lane = 0; lane < active_.size(); ++lane) {
    if (!active_[lane]) continue;
    for (std::size_t i = 0; i < indices.size(); ++i)
      indices[i] = scalar(operands[i], lane).to_integer();
    if (!loaded.empty()) loaded[lane] = memory_.load(op, indices);
    if (!is_store) continue;
    const std::int64_t element = first_element_ + static_cast<std::int64_t>(lane);
    const bool is_alone = kernel_.parameters[op.parameter].is_erased;
    memory_.store(op, indices, values_[op.operands.back()][lane],
                  is_alone ? sole_writer : element - element % sharers);
  }
  if (!op.results.empty()) values_[op.result()].bits = std::move(loaded);
}

void Machine::access_address(const Op& op) {
  const bool is_write = info(op.code).nature == Nature::effect;
  const DType element = dtype(is_write ? op.operands.back() : op.result());
  std::vector<std::uint64_t> loaded(op.results.empty() ? 0 : active_.size());
  for (std::size_t lane = 0; lane < active_.size(); ++lane) {
    if (!active_[lane] || (!is_stream(op) && values_[op.operands[2]][lane] == 0)) continue;
    const std::uint64_t offset =
        is_stream(op) ? first_element_ + lane : values_[op.operands[1]][lane];
    const std::uint64_t address = values_[op.operands[0]][lane] + offset * size_of(element);
    if (!loaded.empty()) loaded[lane] = addresses_.load(op, address, element);
    if (is_write) addresses_.store(op, address, scalar(op.operands.back(), lane));
  }
  if (!op.results.empty()) values_[op.result()].bits = std::move(loaded);
}

void Machine::report(const Op& op) {
  const bool is_print = op.code == Opcode::print;
  for (std::size_t lane = 0; lane < active_.size(); ++lane) {
    if (!active_[lane] || (!is_print && values_[op.operands[0]][lane] != 0)) continue;
    std::vector<Scalar> values;
    for (const Value value : std::span(op.operands).subspan(is_print ? 0 : 1)) {
      values.push_back(scalar(value, lane));
    }
    const std::string text = format_message(op.text, values);
    if (op.code == Opcode::require) {
      throw ArgumentError(fmt::format("{}: {}{}", kernel_.name, text, member_.label));
    }
    if (is_print) {
      print_(text);
      continue;
    }
    const std::int64_t element = first_element_ + static_cast<std::int64_t>(lane);
    trap(op,
         fmt::format("assertion failed{}{}{}",
                     stage_ != nullptr
                         ? fmt::format(" at {} {}", is_in_grid() ? "program" : "element", element)
                         : "",
                     text.empty() ? "" : ": ", text));
  }
}

void Machine::execute(const Block& block, Mask mask, std::span<const Value> targets) {
  std::swap(active_, mask);
  for (const Op& op : block.ops) execute(op);
  // All are read before any is written, since a loop may swap its variables.
  std::vector<Lanes> merged(targets.size());
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (is_in_grid()) {
      merged[i] = values_[block.yields[i]];
      continue;
    }
    for (std::size_t lane = 0; lane < active_.size(); ++lane) {
      merged[i].bits.push_back(values_[active_[lane] ? block.yields[i] : targets[i]][lane]);
    }
  }
  for (std::size_t i = 0; i < targets.size(); ++i) values_[targets[i]] = std::move(merged[i]);
  std::swap(active_, mask);
}

void Machine::branch(const Op& op) {
  const Dependence outer = std::exchange(control_, control_ | dependences_.of_control(op));
  for (const Value result : op.results) values_[result].bits = {0};
  for (const bool taken : {true, false}) {
    Mask mask = active_;
    for (std::size_t lane = 0; lane < mask.size(); ++lane) {
      mask[lane] = mask[lane] && (values_[op.operands[0]][lane] != 0) == taken;
    }
    if (any(mask)) execute(op.blocks[taken ? 0 : 1], std::move(mask), op.results);
  }
  control_ = outer;
}

void Machine::loop(const Op& op) {
  const Dependence outer = std::exchange(control_, control_ | dependences_.of_control(op));
  const Block& body = op.blocks[0];
  const Value index = body.arguments[0];
  const std::span<const Value> carried = std::span(body.arguments).subspan(1);
  const Evaluator less = evaluator(Opcode::less, dtype(index), DType::boolean);
  const Evaluator add = evaluator(Opcode::add, dtype(index), dtype(index));
  values_[index] = values_[op.operands[0]];
  for (std::size_t i = 0; i < carried.size(); ++i)
    values_[carried[i]] = values_[op.operands[i + 2]];
  for (Mask mask = active_;;) {
    for (std::size_t lane = 0; lane < mask.size(); ++lane) {
      mask[lane] = mask[lane] &&
                   less(values_[index][lane], values_[op.operands[1]][lane], 0) != 0 &&
                   (!op.is_while || values_[carried[0]][lane] != 0);
    }
    if (!any(mask)) break;
    if (poll_ != nullptr && body.ops.empty()) poll_();
    execute(body, mask, carried);
    for (std::uint64_t& bits : values_[index].bits) bits = add(bits, 1, 0);
  }
  for (std::size_t i = 0; i < carried.size(); ++i) values_[op.results[i]] = values_[carried[i]];
  control_ = outer;
}

void Machine::execute_each(const Op& each, std::vector<std::uint64_t>& partials) {
  const Block& body = each.blocks[0];
  const auto count = static_cast<std::int64_t>(values_[each.operands[0]][0]);
  memory_.synchronize();
  stage_ = &each;
  for (first_element_ = 0; first_element_ < count; first_element_ += reduction_chunk) {
    active_.assign(std::min(reduction_chunk, count - first_element_), true);
    for (std::size_t k = 0; k < body.arguments.size(); ++k) {
      std::vector<std::uint64_t>& indices = values_[body.arguments[k]].bits;
      indices.resize(active_.size());
      for (std::size_t lane = 0; lane < indices.size(); ++lane) {
        indices[lane] = (first_element_ + lane) / (k == 0 ? 1 : each.block_size);
      }
    }
    for (const Op& op : body.ops) execute(op);
    for (std::size_t i = 0; i < body.yields.size(); ++i) {
      partials.push_back(reduce(each.combiners[i], body.yields[i], 0, reduction_chunk));
    }
  }
  active_ = {true};
  stage_ = nullptr;
  first_element_ = 0;
  memory_.synchronize();
}

}  // namespace kiln::ir::interpreter
