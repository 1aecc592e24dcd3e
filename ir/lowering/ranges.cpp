#include "ir/ranges/ranges.hpp"

#include <fmt/format.h>

#include <utility>

#include "ir/lowering/lowering.hpp"

namespace kiln::ir::lowering {

using syntax::Expression;

Block Lowering::lower_callee(const Expression& call, std::vector<Value> arguments) {
  const Operand function = lower(call.operands[0]);
  Block block{.arguments = std::move(arguments)};
  Call site{.name = call.name, .location = call.location};
  for (const Value argument : block.arguments)
    site.arguments.push_back({{}, {argument, call.location}});
  Block* outer = std::exchange(block_, &block);
  const Operands results = call_value(function, site);
  if (results.size() != 1)
    fail(function.location, fmt::format("'{}' needs a function that gives one value", call.name));
  block.yields = {value_of(results[0])};
  block_ = outer;
  return block;
}

Lowering::Operands Lowering::lower_row_bounds(const Expression& call) {
  require_arguments(call, 3);
  const Location where = call.location;
  std::vector<Value> arguments;
  for (const std::size_t i : {1, 2}) {
    // A copy, since the function may also have captured the value.
    const Value tile = value_of(lower(call.operands[i]));
    arguments.push_back(at(where).add(Opcode::cast, kernel_.type(tile), {tile}).result());
  }
  const Block function = lower_callee(call, std::move(arguments));
  require_type(kernel_.type(function.yields[0]), booleans | signed_integers, call.name, where);
  const auto [low, high] = emit_row_bounds(kernel_, function, block_->ops, where);
  return {{low, where}, {high, where}};
}

Operand Lowering::lower_varies(const Expression& call) {
  require_arguments(call, 2);
  const Value count = integer_of(lower(call.operands[1]), "the count");
  const Block function = lower_callee(call, {kernel_.new_value(kernel_.type(count))});
  return {emit_varies(kernel_, function, count, block_->ops, call.location), call.location};
}

Operand Lowering::lower_work(const Expression& call) {
  require_arguments(call, 2);
  const Type type = type_of(lower(call.operands[1]));
  const Work work = work_of(kernel_, lower_callee(call, {kernel_.new_value(type)}));
  const int count = call.name == "gathers" ? work.gathers : work.operations;
  return {at(call.location).integer(count, DType::i32), call.location};
}

}  // namespace kiln::ir::lowering
