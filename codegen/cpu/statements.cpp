#include "codegen/cpu/statements.hpp"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "codegen/checks.hpp"
#include "codegen/cpu/arithmetic.hpp"
#include "codegen/cpu/atomics.hpp"
#include "codegen/cpu/polling.hpp"

namespace kiln::codegen::cpu {

using ir::Op;
using ir::Opcode;
using ir::Value;

Type Statements::type(Value value) const {
  return {kernel_.dtype(value), dependences_[value].is_uniform() ? 0 : lanes_};
}

void Statements::bind(Value value, const Operand& operand) {
  values_[value] = [operand] { return operand; };
}

void Statements::emit(const ir::Block& block) {
  for (const Op& op : block.ops) emit(op);
}

void Statements::emit(const Op& op) {
  if (op.code == Opcode::constant) return bind(op.result(), constant(op.literal));
  f_.mark(op.location);
  if (op.code == Opcode::branch) return emit_branch(op);
  if (op.code == Opcode::loop) return emit_loop(op);
  if (op.code == Opcode::require) return emit_check(op);
  if (!is_arithmetic(op.code)) return emit_access(op);
  const Type result = type(op.result());
  std::vector<Operand> operands;
  operands.reserve(op.operands.size());
  for (const Value operand : op.operands) operands.push_back(f_.splat(get(operand), result.lanes));
  bind(op.result(), arithmetic(f_, op.code, operands, result.dtype));
}

Operand Statements::within_mask(const Operand& condition) {
  return mask_ ? f_.binary("and", *mask_, condition) : condition;
}

void Statements::for_lanes(const Op& op, const Operand& condition, const LaneVisitor& body) {
  std::vector<Operand> operands;
  operands.reserve(op.operands.size());
  for (const Value operand : op.operands) operands.push_back(get(operand));
  if (lanes_ == 0) return f_.when(condition, [&] { body(operands, integer(0)); });
  const Operand mask = within_mask(f_.splat(condition, lanes_));
  f_.when(f_.any(mask), [&] {
    f_.count(integer(0), integer(lanes_), 1, [&](const Operand& lane) {
      const auto in_lane = [&](const Operand& x) {
        if (x.type.lanes == 0) return x;
        return f_.value({x.type.dtype}, "extractelement {}, {}", x.typed(), lane.typed());
      };
      f_.when(in_lane(mask), [&] {
        std::ranges::transform(operands, operands.begin(), in_lane);
        body(operands, lane);
      });
    });
  });
}

// The host reads the Failure only once all threads have finished, so one state says it all.
void Statements::emit_check(const Op& op) {
  const auto field = [&](std::size_t offset) {
    return advance(f_, "%failure", DType::u8, integer(offset));
  };
  const Operand fails = arithmetic(f_, Opcode::logical_not, {get(op.operands[0])}, DType::boolean);
  for_lanes(op, fails, [&](std::span<const Operand> operands, const Operand& /*lane*/) {
    const Operand ready = integer(Failure::ready);
    const Operand before =
        f_.value({DType::i64}, "atomicrmw xchg ptr %failure, {} monotonic", ready.typed());
    f_.when(f_.compare("icmp ne", before, ready), [&] {
      store(f_, integer(stage_.number_of(op)), field(offsetof(Failure, check)));
      store(f_, get(stage_.checked_member), field(offsetof(Failure, member)));
      for (std::size_t i = 1; i < operands.size(); ++i)
        store(f_, operands[i], field(offsetof(Failure, values) + 8 * (i - 1)));
    });
  });
}

void Statements::emit_atomic(const Op& op) {
  const Variables old = variables_for(op.results);
  for_lanes(op, get(op.operands[2]), [&](std::span<const Operand> in, const Operand& lane) {
    const std::string pointer = pointer_to(f_, in[0], in[3].type.dtype, in[1]);
    update_atomically(f_, op.combiner, in[3], pointer, [&](const Operand& found) {
      if (old.empty()) return;
      f_.set(old[0], lanes_ == 0 ? found
                                 : f_.value(old[0].type, "insertelement {}, {}, {}",
                                            f_.get(old[0]).typed(), found.typed(), lane.typed()));
    });
  });
  bind_all(op.results, old);
}

void Statements::emit_access(const Op& op) {
  if (op.is_atomic) return emit_atomic(op);
  const Operand address = get(op.operands[0]);
  const bool is_read = !op.results.empty();
  const Value value = is_read ? op.result() : op.operands.back();
  const DType dtype = kernel_.dtype(value);
  if (is_stream(op)) {
    const std::string pointer = pointer_to(f_, address, dtype, first_);
    if (is_read) return bind(value, load(f_, type(value), pointer, mask_));
    return store(f_, get_vector(value), pointer, mask_);
  }
  if (is_read ? type(value).lanes == 0 : lanes_ == 0) {
    const std::string pointer = pointer_to(f_, address, dtype, get(op.operands[1]));
    if (is_read) return bind(value, load(f_, type(value), pointer, get(op.operands[2])));
    return store(f_, get(value), pointer, get(op.operands[2]));
  }
  const std::string pointers = pointer_to(f_, address, dtype, get_vector(op.operands[1]));
  const Operand mask = within_mask(get_vector(op.operands[2]));
  if (is_read) return bind(value, gather(f_, type(value), pointers, mask));
  scatter(f_, get_vector(value), pointers, mask);
}

Statements::Variables Statements::variables_for(std::span<const Value> values) {
  Variables variables;
  for (const Value value : values) {
    variables.push_back(f_.variable(type(value)));
    f_.set(variables.back(), constant({kernel_.dtype(value), 0}, type(value).lanes));
  }
  return variables;
}

void Statements::bind_all(std::span<const Value> values, const Variables& variables) {
  for (std::size_t i = 0; i < values.size(); ++i) bind(values[i], f_.get(variables[i]));
}

void Statements::emit_yielding(const ir::Block& block, const Variables& targets, const Mask& mask) {
  const Mask outer = mask_;
  if (mask) mask_ = mask;
  emit(block);
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const Value yielded = block.yields[i];
    f_.set(targets[i],
           mask ? f_.select(*mask, get_vector(yielded), f_.get(targets[i])) : get(yielded));
  }
  mask_ = outer;
}

void Statements::emit_branch(const Op& op) {
  const Variables results = variables_for(op.results);
  const Operand condition = get(op.operands[0]);
  if (condition.type.lanes == 0) {
    f_.when(
        condition, [&] { emit_yielding(op.blocks[0], results, {}); },
        [&] { emit_yielding(op.blocks[1], results, {}); });
    return bind_all(op.results, results);
  }
  for (std::size_t arm = 0; arm < 2; ++arm) {
    const ir::Block& block = op.blocks[arm];
    const Operand mask = within_mask(
        arm == 0 ? condition : arithmetic(f_, Opcode::logical_not, {condition}, DType::boolean));
    const auto run = [&] { emit_yielding(block, results, mask); };
    // A test that data decides is mispredicted often, which costs more than a little arithmetic.
    const bool is_cheap = block.ops.size() <= 16 &&
                          std::all_of(block.ops.begin(), block.ops.end(),
                                      [](const Op& inner) { return is_arithmetic(inner.code); });
    if (is_cheap) {
      run();
    } else {
      f_.when(f_.any(mask), run);
    }
  }
  bind_all(op.results, results);
}

void Statements::emit_loop(const Op& op) {
  const ir::Block& body = op.blocks[0];
  const Type index_type = type(body.arguments[0]);
  const Variable index = f_.variable(index_type);
  const Variables carried = variables_for(op.results);
  f_.set(index, get(op.operands[0]));
  for (std::size_t i = 0; i < carried.size(); ++i) f_.set(carried[i], get(op.operands[i + 2]));
  const Operand end = f_.splat(get(op.operands[1]), index_type.lanes);
  Mask mask;
  const auto goes_on = [&] {
    Operand below = arithmetic(f_, Opcode::less, {f_.get(index), end}, DType::boolean);
    if (op.is_while) below = f_.binary("and", below, f_.get(carried[0]));
    if (index_type.lanes == 0) return below;
    mask = within_mask(below);
    return f_.any(*mask);
  };
  f_.repeat(goes_on, [&] {
    const Operand now = f_.get(index);
    bind(body.arguments[0], now);
    bind_all(std::span(body.arguments).subspan(1), carried);
    emit_yielding(body, carried, mask);
    const Operand next = f_.binary("add", now, integer(1, index_type));
    f_.set(index, mask ? f_.select(*mask, next, now) : next);
    poll(f_, kernel_, body, std::max(lanes_, 1));
  });
  bind_all(op.results, carried);
}

}  // namespace kiln::codegen::cpu
