#include "ir/passes/rewriter.hpp"

#include <utility>

namespace kiln::ir {

Rewriter::Rewriter(Kernel& kernel, Rule rule)
    : kernel_(kernel), rule_(std::move(rule)), uses_(count_uses(kernel, kernel.body)) {}

void Rewriter::run() { rewrite(kernel_.body, false); }

bool Rewriter::is_temporary(Value value) const {
  const auto owner = owners_.find(value);
  return owner != owners_.end() && owner->second == block_ &&
         (value >= uses_.size() || uses_[value] <= 1);
}

Value Rewriter::current(Value value) const {
  const auto found = replacements_.find(value);
  return found == replacements_.end() ? value : found->second;
}

void Rewriter::rewrite(Block& block, bool is_in_grid) {
  Block* const outer = std::exchange(block_, &block);
  for (Op& op : std::exchange(block.ops, {})) {
    for (Value& operand : op.operands) operand = current(operand);
    for (Block& inner : op.blocks) rewrite(inner, is_in_grid || op.code == Opcode::grid);
    location_ = op.location;
    if (!is_in_grid || !rule_(op)) keep(std::move(op));
  }
  for (Value& yielded : block.yields) yielded = current(yielded);
  block_ = outer;
}

void Rewriter::keep(Op op) {
  definitions_.note(op);
  for (const Value result : op.results) owners_[result] = block_;
  block_->ops.push_back(std::move(op));
}

Value Rewriter::make(Op op, Type type, Shape shape) {
  const Value result = kernel_.new_value(type);
  kernel_.values[result].shape = shape;
  op.results = {result};
  if (op.location.file == nullptr) op.location = location_;
  if (!rule_(op)) keep(std::move(op));
  return current(result);
}

Value Rewriter::make(Opcode code, std::vector<Value> operands) {
  const Type type = is_comparison(code) ? Type(DType::boolean) : kernel_.type(operands.back());
  const Shape shape = kernel_.shape_of_all(operands);
  return make({.code = code, .operands = std::move(operands)}, type, shape);
}

Value Rewriter::constant(Scalar literal) { return make({.literal = literal}, literal.dtype, {}); }

bool Rewriter::replace(Value old, Value by) {
  if (const Shape shape = kernel_.shape(old); shape != kernel_.shape(by)) {
    const auto size = [&](int count) { return constant(Scalar::from_integer(DType::i32, count)); };
    by = make({.code = Opcode::broadcast, .operands = {by, size(shape.rows), size(shape.columns)}},
              kernel_.type(old), shape);
  }
  uses_.resize(kernel_.values.size());
  uses_[by] += uses_[old];
  if (kernel_.values[by].name.empty()) kernel_.values[by].name = kernel_.values[old].name;
  replacements_[old] = by;
  return true;
}

}  // namespace kiln::ir
