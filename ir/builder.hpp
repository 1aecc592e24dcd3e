// Appends operations to a block. It checks nothing: the caller knows the types.
#pragma once

#include <utility>
#include <vector>

#include "ir/kernel.hpp"

namespace kiln::ir {

class Builder {
 public:
  Builder(Kernel& kernel, std::vector<Op>& ops, Location location)
      : kernel_(kernel), ops_(ops), location_(location) {}

  [[nodiscard]] Location location() const { return location_; }

  /// The reference lasts until the next operation is added.
  Op& add(Opcode code, std::vector<Value> operands = {}) {
    return ops_.emplace_back(
        Op{.code = code, .operands = std::move(operands), .location = location_});
  }

  Op& add(Opcode code, Type result, std::vector<Value> operands = {}) {
    Op& op = add(code, std::move(operands));
    op.results = {kernel_.new_value(result)};
    kernel_.values.back().shape = kernel_.shape_of_all(op.operands);
    return op;
  }

  /// For an operation whose shape is not that of its operands.
  Value tile(Opcode code, Type type, std::vector<Value> operands, Shape shape) {
    const Value result = add(code, type, std::move(operands)).result();
    kernel_.values[result].shape = shape;
    return result;
  }

  Value broadcast(Value value, Shape to) {
    return tile(Opcode::broadcast, kernel_.type(value),
                {value, integer(to.rows), integer(to.columns)}, to);
  }

  Value constant(Scalar literal) {
    Op& op = add(Opcode::constant, literal.dtype);
    op.literal = literal;
    return op.result();
  }

  Value integer(WideInt value, DType dtype = DType::i64) {
    return constant(Scalar::from_integer(dtype, value));
  }

  Value boolean(bool value) { return integer(value ? 1 : 0, DType::boolean); }

  Value present(int parameter) {
    Op& op = add(Opcode::present, DType::boolean);
    op.parameter = parameter;
    return op.result();
  }

  Value cast(Value value, Type to) {
    return kernel_.type(value) == to ? value : add(Opcode::cast, to, {value}).result();
  }

  /// Arithmetic whose result is a bool for a comparison, and otherwise like its last operand.
  Value apply(Opcode code, std::vector<Value> operands) {
    const Type result = is_comparison(code) ? Type(DType::boolean) : kernel_.type(operands.back());
    return add(code, result, std::move(operands)).result();
  }

  Op& last() { return ops_.back(); }

  /// Makes `existing` the name of the operation that was added last.
  void rename_last(Value existing) { ops_.back().results = {existing}; }

 private:
  Kernel& kernel_;
  std::vector<Op>& ops_;
  Location location_;
};

/// Rebuilds each block below `block`, innermost first. `expand(op, builder)` either adds the
/// operations that replace `op` and returns true, or returns false to keep it after what it added.
template <typename Expander>
void rewrite(Kernel& kernel, Block& block, const Expander& expand) {
  std::vector<Op> old = std::exchange(block.ops, {});
  for (Op& op : old) {
    for (Block& inner : op.blocks) rewrite(kernel, inner, expand);
    Builder builder(kernel, block.ops, op.location);
    if (!expand(op, builder)) block.ops.push_back(std::move(op));
  }
}

}  // namespace kiln::ir
