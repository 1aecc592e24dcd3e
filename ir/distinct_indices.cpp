#include "ir/distinct_indices.hpp"

#include <algorithm>
#include <bit>
#include <ranges>
#include <set>

namespace kiln::ir {
namespace {

// Deeper expressions count as unknown, which bounds the stack and the time.
constexpr int deepest_index = 64;

/// The value of an integer that is at least 32 bits wide is taken not to wrap.
bool keeps_integer(const Kernel& kernel, const Op& cast) {
  constexpr DTypeSet wide{DType::i32, DType::u32, DType::i64, DType::u64};
  return integers.contains(kernel.possible_dtypes(kernel.type(cast.operands[0]))) &&
         wide.contains(kernel.possible_dtypes(kernel.type(cast.result())));
}

}  // namespace

DistinctIndices::DistinctIndices(const Kernel& kernel, const Dependences& dependences,
                                 const Op& stage)
    : kernel_(kernel),
      dependences_(dependences),
      stage_(&stage),
      origins_(definitions_in(kernel, kernel.body)) {
  inner_.insert(stage.results.begin(), stage.results.end());
  survey(stage.blocks[0], &stage);
  analyze(stage.blocks[0]);
}

DistinctIndices::DistinctIndices(const Kernel& kernel, const Dependences& dependences)
    : kernel_(kernel), dependences_(dependences), origins_(definitions_in(kernel, kernel.body)) {
  survey(kernel.body, nullptr);
  analyze(kernel.body);
}

void DistinctIndices::survey(const Block& block, const Op* owner) {
  for (const Value argument : block.arguments) origins_[argument] = owner;
  inner_.insert(block.arguments.begin(), block.arguments.end());
  for (const Op& op : block.ops) {
    if (op.code == Opcode::store) written_.insert(op.parameter);
    inner_.insert(op.results.begin(), op.results.end());
    for (const Block& inside : op.blocks) survey(inside, &op);
  }
}

void DistinctIndices::analyze(const Block& block) {
  // Indices first, since the depth of a condition must not cut their expansion short.
  walk(block, [&](const Op& op) {
    if ((op.code != Opcode::load && op.code != Opcode::store) || !written_.contains(op.parameter))
      return;
    for (const Value index : indices_of(op)) polynomial_of(index);
  });
  find_conditions(block, {});
}

// Backwards, so that a load comes after its uses. What it reads for an element that a store's
// condition then drops is no part of any race.
void DistinctIndices::find_conditions(const Block& block, const Access& around) {
  const auto use = [&](Value value, const std::vector<Polynomial>& conditions) {
    std::erase_if(
        used_under_.try_emplace(value, conditions).first->second,
        [&](const Polynomial& held) { return std::ranges::count(conditions, held) == 0; });
  };
  for (const Value yielded : block.yields) use(yielded, around.conditions);
  for (const Op& op : std::views::reverse(block.ops)) {
    Access here = around;
    if (is_arithmetic(op.code) || op.code == Opcode::load) {
      const auto used = used_under_.find(op.result());
      if (used != used_under_.end()) here.conditions = used->second;
    }
    const Value mask = op.is_masked ? op.operands[indices_of(op).size()] : no_value;
    if (op.is_masked) {
      use(mask, here.conditions);
      here.conditions.push_back(polynomial_of(mask));
    }
    for (const Value operand : op.operands) use(operand, here.conditions);
    if (written_.contains(op.parameter)) accesses_[&op] = here;
    for (const Block& inner : op.blocks) {
      Access inside = around;
      if (op.code == Opcode::branch) {
        (&inner == op.blocks.data() ? inside.conditions : inside.denied)
            .push_back(polynomial_of(op.operands[0]));
      }
      find_conditions(inner, inside);
    }
  }
}

DistinctIndices::Access DistinctIndices::access_of(const Op& op) {
  Access access = accesses_.at(&op);
  for (const Value index : indices_of(op)) access.indices.push_back(polynomial_of(index));
  return access;
}

bool DistinctIndices::are_alternatives(const Access& a, const Access& b) const {
  const auto denies = [&](const Access& one, const Access& other) {
    return std::ranges::any_of(one.denied, [&](const Polynomial& condition) {
      return is_fixed(condition) && std::ranges::count(other.conditions, condition) > 0;
    });
  };
  return denies(a, b) || denies(b, a);
}

std::set<int> DistinctIndices::promises_in(const Access& access) const {
  IndexDeduction deduction(symbols_);
  for (const Polynomial& index : access.indices) deduction.note(index);
  std::set<int> promises = deduction.involved();
  std::erase_if(promises, [&](int number) { return !symbols_[number].is_distinct; });
  return promises;
}

bool DistinctIndices::stay_with_one_worker(const Access& a, const Access& b, bool is_by_block) {
  std::span<const Value> positions = stage_->blocks[0].arguments;
  if (stage_->code == Opcode::each)
    positions = is_by_block ? positions.last(1) : positions.first(1);
  return agree_on(a, b, positions);
}

IndexDeduction DistinctIndices::suppose_equal(const Access& a, const Access& b,
                                              std::span<const Polynomial> of_interest) const {
  IndexDeduction deduction(symbols_);
  for (const Polynomial& value : of_interest) deduction.note(value);
  for (std::size_t axis = 0; axis < a.indices.size(); ++axis)
    deduction.add_equal(a.indices[axis], b.indices[axis]);
  deduction.add_conditions(a.conditions, b.conditions);
  deduction.run();
  return deduction;
}

bool DistinctIndices::agree_on(const Access& a, const Access& b, std::span<const Value> positions) {
  const std::set<int> promises = promises_in(a);
  if (std::ranges::any_of(promises_in(b), [&](int number) { return promises.contains(number); }))
    return true;
  std::vector<Polynomial> values;
  values.reserve(positions.size());
  for (const Value position : positions) values.push_back(polynomial_of(position));
  const IndexDeduction deduction = suppose_equal(a, b, values);
  return std::ranges::all_of(values,
                             [&](const Polynomial& value) { return deduction.agrees(value); }) ||
         deduction.is_contradictory();
}

bool DistinctIndices::never_meet(const Access& a, const Access& b) const {
  return suppose_equal(a, b, {}).is_contradictory();
}

bool DistinctIndices::differ_within_tile(const Access& access) const {
  if (!promises_in(access).empty()) return true;
  IndexDeduction deduction(symbols_);
  for (const Polynomial& index : access.indices) deduction.add_equal(index, index);
  std::set<int> axes = deduction.involved();
  std::erase_if(axes, [&](int number) { return !symbols_[number].is_tile_axis; });
  deduction.add_conditions(access.conditions, access.conditions);
  deduction.share_scalars();
  deduction.run();
  return std::ranges::all_of(axes,
                             [&](int axis) { return deduction.agrees(Polynomial::symbol(axis)); });
}

bool DistinctIndices::is_fixed(const Polynomial& value) const {
  return std::ranges::all_of(value.terms, [&](const auto& term) {
    return std::ranges::all_of(
        term.first, [&](int number) { return symbols_[number].code == Opcode::constant; });
  });
}

Polynomial DistinctIndices::intern(Symbol symbol, std::int64_t tag) {
  const auto [known, is_new] =
      numbers_.try_emplace({symbol.code, tag, symbol.operands}, static_cast<int>(symbols_.size()));
  if (symbol.code && !symbol.is_distinct &&
      std::ranges::all_of(symbol.operands,
                          [&](const Polynomial& part) { return is_fixed(part); })) {
    symbol = {Opcode::constant};
  }
  if (is_new) symbols_.push_back(std::move(symbol));
  return Polynomial::symbol(known->second);
}

Polynomial DistinctIndices::unknown(Value value, Symbol facts) {
  if (!inner_.contains(value)) facts = {Opcode::constant};
  facts.is_scalar = !dependences_[value].on(Dependence::element);
  return intern(std::move(facts), value);
}

Polynomial DistinctIndices::polynomial_of(Value value, bool is_transposed, int depth) {
  const auto known = polynomials_.find({value, is_transposed});
  if (known != polynomials_.end()) return known->second;
  Polynomial result = depth < deepest_index && origins_[value] != nullptr
                          ? expand(value, is_transposed, depth + 1)
                          : unknown(value, {});
  if (!result.is_small()) result = unknown(value, {});
  return polynomials_[{value, is_transposed}] = result;
}

Polynomial DistinctIndices::expand(Value value, bool is_transposed, int depth) {
  const Op& op = *origins_[value];
  const auto of = [&](Value operand) {
    return polynomial_of(operand, is_transposed != (op.code == Opcode::transpose), depth);
  };
  if (std::ranges::count(op.results, value) == 0)
    return expand_argument(value, is_transposed, depth);
  // What a reduction gives depends on other workers' values.
  if (is_stage(op) || is_block_reduction(op.code) || is_row_reduction(op.code) ||
      is_column_reduction(op.code)) {
    return unknown(value, {});
  }
  std::vector<Polynomial> operands;
  for (const Value operand : op.blocks.empty() ? op.operands : captures_of(op))
    operands.push_back(of(operand));
  if (is_shape_query(op.code)) return intern({Opcode::constant}, value);
  // One element may hold different values at different times, and a slice takes other elements'.
  if (contains(op, [&](const Op& inner) {
        return (inner.code == Opcode::load && written_.contains(inner.parameter)) ||
               inner.is_atomic || inner.code == Opcode::gather || inner.code == Opcode::scatter_add;
      })) {
    return unknown(value, {.operands = std::move(operands)});
  }
  if (!op.blocks.empty()) return intern({op.code, std::move(operands)}, value);
  return expand_operation(op, std::move(operands), is_transposed);
}

Polynomial DistinctIndices::expand_argument(Value value, bool is_transposed, int depth) {
  const Op& op = *origins_[value];
  const auto of = [&](Value operand) { return polynomial_of(operand, is_transposed, depth); };
  const Block& body = op.blocks[0];
  const auto position = std::ranges::find(body.arguments, value) - body.arguments.begin();
  if (op.code == Opcode::grid || (op.code == Opcode::each && position == 0))
    return unknown(value, {.extent = of(op.operands[position])});
  if (op.code == Opcode::each)
    return intern({Opcode::divide, {of(body.arguments[0]), Polynomial::constant(op.block_size)}});
  const Polynomial first = of(op.operands[0]);
  if (position == 0) {
    Polynomial steps = of(op.operands[1]) - first;
    // A loop that ends at the lesser of two bounds takes no more steps than either allows.
    if (const Op* end = origins_[op.operands[1]]; end != nullptr && end->code == Opcode::min) {
      for (const Value bound : end->operands) {
        if (!is_fixed(steps)) steps = of(bound) - first;
      }
    }
    return first + unknown(value, {.extent = steps});
  }
  // A variable stands for itself while its next value is expanded, which shows what it gains.
  const Polynomial itself = polynomials_[{value, is_transposed}] = unknown(value, {});
  const Polynomial initial = of(op.operands[position + 1]);
  const Polynomial next = of(body.yields[position - 1]);
  if (is_fixed(next - itself)) return initial + (of(body.arguments[0]) - first) * (next - itself);
  return unknown(value, {.operands = {initial, next}});
}

Polynomial DistinctIndices::expand_operation(const Op& op, std::vector<Polynomial> operands,
                                             bool is_transposed) {
  const Type type = kernel_.type(op.result());
  const WideInt literal = operands.size() == 2 ? operands[1].as_constant().value_or(-1) : -1;
  const auto remainder = [&](const Polynomial& divisor) {
    return intern({Opcode::remainder, {operands[0], divisor}, divisor});
  };
  if (!integers.contains(kernel_.possible_dtypes(type))) {
    const bool is_test = is_comparison(op.code) || op.code == Opcode::logical_and;
    return intern({op.code, std::move(operands)}, is_test ? 0 : op.result());
  }
  switch (op.code) {
    case Opcode::constant: return Polynomial::constant(op.literal.to_integer());
    case Opcode::add: return operands[0] + operands[1];
    case Opcode::subtract: return operands[0] - operands[1];
    case Opcode::negate: return Polynomial() - operands[0];
    case Opcode::multiply: return operands[0] * operands[1];
    case Opcode::divide:
      if (literal <= 0 || !operands[0].as_constant()) break;
      return Polynomial::constant(operands[0].as_constant().value_or(0) / literal);
    case Opcode::remainder: return remainder(operands[1]);
    case Opcode::broadcast:
    case Opcode::transpose: return operands[0];
    case Opcode::distinct:
      return intern({.code = op.code, .operands = std::move(operands), .is_distinct = true});
    case Opcode::cast:
      if (keeps_integer(kernel_, op)) return operands[0];
      return intern({op.code, std::move(operands)}, op.result());
    case Opcode::row_index:
    case Opcode::column_index: {
      const bool is_row = (op.code == Opcode::row_index) != is_transposed;
      return intern({.operands = operands, .extent = operands[0], .is_tile_axis = true},
                    is_row ? -1 : -2);
    }
    case Opcode::shift_left:
    case Opcode::shift_right: {
      if (literal < 0 || literal >= 48) break;
      const Polynomial power = Polynomial::constant(WideInt{1} << literal);
      if (op.code == Opcode::shift_left) return operands[0] * power;
      return intern({Opcode::divide, {operands[0], power}});
    }
    case Opcode::bit_and:
      if (literal < 0 || !std::has_single_bit(static_cast<std::uint64_t>(literal + 1))) break;
      return remainder(Polynomial::constant(literal + 1));
    default: break;
  }
  return intern({op.code, std::move(operands)}, op.code == Opcode::load ? op.parameter : 0);
}

}  // namespace kiln::ir
