#include "ir/emitter.hpp"

#include <utility>

namespace kiln::ir {

Type wide(const Kernel& kernel, Type type) {
  const DTypeSet possible = kernel.possible_dtypes(type);
  if (!possible.contains(DType::f64)) return DType::f32;
  type.is_widened |= (possible & narrow_floats) != DTypeSet{};
  return type;
}

Value Emitter::number(double value, Type type) {
  return cast(constant(Scalar::from_double(type.is_variable() ? DType::f64 : type.dtype, value)),
              type);
}

Value Emitter::reaches(Value value, Value extreme) {
  return apply(Opcode::logical_or,
               {equal(value, extreme), apply(Opcode::not_equal, {value, value})});
}

Value Emitter::only(Value condition, Value value) {
  return apply(Opcode::select, {condition, value, number(0, kernel_.type(value))});
}

Value Emitter::load(int tensor, std::vector<Value> indices, bool is_masked) {
  Op& op = add(Opcode::load, kernel_.parameters[tensor].type, std::move(indices));
  op.parameter = tensor;
  op.is_masked = is_masked;
  return op.result();
}

Op& Emitter::store(int tensor, std::vector<Value> indices, Value value, bool is_masked) {
  indices.push_back(cast(value, kernel_.parameters[tensor].type));
  Op& op = add(Opcode::store, std::move(indices));
  op.parameter = tensor;
  op.is_masked = is_masked;
  return op;
}

std::vector<Value> Emitter::extents(int tensor) {
  std::vector<Value> sizes = kernel_.parameters[tensor].extents;
  for (const Axis& axis : kernel_.parameters[tensor].axes) {
    sizes.push_back(axis.dimension < 0 ? integer(axis.size)
                                       : kernel_.dimensions[axis.dimension].value);
  }
  return sizes;
}

void Emitter::when(Value condition, const std::function<void(Emitter&)>& work) {
  if (condition == no_value) return work(*this);
  std::vector<Block> arms(2);
  Emitter inside(kernel_, arms[0].ops, location());
  work(inside);
  add(Opcode::branch, {condition}).blocks = std::move(arms);
}

void Emitter::for_each_element(
    int tensor, const std::function<void(Emitter&, const std::vector<Value>&)>& work) {
  const std::vector<Value> sizes = extents(tensor);
  if (sizes.empty()) return work(*this, {});
  Block body{.arguments = {kernel_.new_value(DType::i64)}};
  Emitter element(kernel_, body.ops, location());
  std::vector<Value> indices(sizes.size(), body.arguments[0]);
  Value count = sizes[0];
  for (std::size_t axis = sizes.size() - 1; axis > 0; --axis) {
    count = times(count, sizes[axis]);
    indices[axis] = element.apply(Opcode::remainder, {indices[0], sizes[axis]});
    indices[0] = element.apply(Opcode::divide, {indices[0], sizes[axis]});
  }
  work(element, indices);
  add(Opcode::each, {count}).blocks.push_back(std::move(body));
}

void Emitter::fill(int tensor, Value value) {
  value = cast(value, kernel_.parameters[tensor].type);
  for_each_element(tensor, [&](Emitter& element, const std::vector<Value>& indices) {
    element.store(tensor, indices, value);
  });
}

}  // namespace kiln::ir
