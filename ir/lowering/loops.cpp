#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "ir/lowering/lowering.hpp"

namespace kiln::ir::lowering {

std::vector<std::size_t> Lowering::enter_loop(Op& loop, const syntax::Statement& statement) {
  std::vector<std::size_t> variables = scope_.assigned_in(statement);
  for (const std::size_t index : variables) {
    Binding& binding = scope_[index];
    const auto carry = [&](const Operand& initial, std::string_view name) {
      if (initial.value() == nullptr) {
        fail(binding.name.location,
             fmt::format("'{}' needs a value before the loop that assigns it", name));
      }
      ++size_;
      loop.operands.push_back(*initial.value());
      loop.blocks[0].arguments.push_back(kernel_.new_value(type_of(initial), std::string(name)));
      return Operand{loop.blocks[0].arguments.back(), initial.location, initial.untyped};
    };
    binding.operand = binding.operand.map_leaves(binding.name.text, carry);
  }
  return variables;
}

void Lowering::leave_loop(Op& loop, std::span<const std::size_t> variables) {
  const auto pass_out = [&](const Operand& next, std::string_view name) {
    loop.blocks[0].yields.push_back(*next.value());
    loop.results.push_back(kernel_.new_value(type_of(next), std::string(name)));
    return Operand{loop.results.back(), next.location, next.untyped};
  };
  for (const std::size_t index : variables) {
    Binding& binding = scope_[index];
    binding.operand = binding.operand.map_leaves(binding.name.text, pass_out);
  }
}

/// How many of `first`, `first + stride`, ... come before `end`. It is an i64 or a u64, in which
/// the distance between narrower bounds cannot wrap.
Value Lowering::trip_count(const Operand& step, Value first, Value end, Value stride) {
  const auto* literal = std::get_if<WideInt>(step.literal());
  if (literal != nullptr && *literal == 0) fail(step.location, "a loop's step cannot be 0");
  Builder builder = at(step.location);
  const DType wide = kernel_.type(first) == DType::u64 ? DType::u64 : DType::i64;
  for (Value* bound : {&first, &end, &stride}) *bound = builder.cast(*bound, wide);
  const Value zero = builder.integer(0, wide);
  const Value one = builder.integer(1, wide);
  const Value distance = builder.apply(Opcode::subtract, {end, first});
  Value count = zero;
  for (const bool rises : {true, false}) {
    if (literal != nullptr && rises != (*literal > 0)) continue;
    const Opcode before = rises ? Opcode::less : Opcode::greater;
    const Value runs = builder.apply(Opcode::logical_and, {builder.apply(before, {zero, stride}),
                                                           builder.apply(before, {first, end})});
    const Value last = builder.apply(rises ? Opcode::subtract : Opcode::add, {distance, one});
    const Value steps =
        builder.apply(Opcode::add, {builder.apply(Opcode::divide, {last, stride}), one});
    count = builder.apply(Opcode::select, {runs, steps, count});
  }
  return count;
}

void Lowering::lower(const syntax::For& form, const syntax::Statement& statement) {
  Operands bounds{lower(form.first), lower(form.end)};
  if (form.step) bounds.push_back(lower(*form.step));
  widen_to_index(bounds);
  Type type = common_type(bounds, "for");
  Untyped untyped = untyped_result(info(Opcode::remainder), bounds, type, form.index.location);
  untyped.allowed = untyped.allowed & integers;
  require_type(type, integers, "for", form.end.location);
  untyped.widens = type == DType::i64 && untyped.allowed == DTypeSet{};
  std::vector<Value> values;
  for (const Operand& bound : bounds) values.push_back(value_of(bound, type, {}));

  Op op{.code = Opcode::loop, .blocks = std::vector<Block>(1), .location = statement.location};
  op.operands = {values[0], values[1]};
  if (form.step) {
    op.operands[1] = trip_count(bounds[2], values[0], values[1], values[2]);
    op.operands[0] = at(op.location).integer(0, kernel_.dtype(op.operands[1]));
  }
  Block& body = op.blocks[0];
  body.arguments = {kernel_.new_value(kernel_.type(op.operands[0]))};
  Value index = body.arguments[0];
  if (form.step) {
    Builder inside(kernel_, body.ops, op.location);
    index = inside.apply(Opcode::multiply, {inside.cast(index, type), values[2]});
    index = inside.apply(Opcode::add, {values[0], index});
  }

  const std::vector<std::size_t> variables = enter_loop(op, statement);
  const std::size_t names = scope_.size();
  define(form.index, {index, form.index.location, untyped});
  lower_into(body, form.body);
  scope_.truncate(names);
  leave_loop(op, variables);
  block_->ops.push_back(std::move(op));
}

/// The condition is worked out before the loop and at the end of each iteration.
void Lowering::lower(const syntax::While& form, const syntax::Statement& statement) {
  const auto condition = [&] {
    return value_of(lower(form.condition), DType::boolean, "the condition");
  };
  Op op{.code = Opcode::loop,
        .blocks = std::vector<Block>(1),
        .location = statement.location,
        .is_while = true};
  Builder before = at(op.location);
  op.operands = {before.integer(0), before.integer(highest(DType::i64)), condition()};
  Block& body = op.blocks[0];
  body.arguments = {kernel_.new_value(DType::i64), kernel_.new_value(DType::boolean)};
  op.results = {kernel_.new_value(DType::boolean)};

  const std::vector<std::size_t> variables = enter_loop(op, statement);
  lower_into(body, form.body);
  Block* const outer = std::exchange(block_, &body);
  body.yields = {condition()};
  block_ = outer;
  leave_loop(op, variables);
  // A condition that is the first variable needs no second, so printed IR parses as itself.
  const LoopView loop{op};
  if (loop.variables() > 1 && loop.initial(0) == loop.initial(1) && loop.next(0) == loop.next(1))
    drop_result(op, 0);
  block_->ops.push_back(std::move(op));
}

}  // namespace kiln::ir::lowering
