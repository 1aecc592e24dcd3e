// A builder for a kernel that is not specialized yet, so that its types may be variables.
#pragma once

#include <functional>
#include <vector>

#include "ir/builder.hpp"

namespace kiln::ir {

/// Gradients are carried and summed in at least f32.
Type wide(const Kernel& kernel, Type type);

class Emitter : public Builder {
 public:
  Emitter(Kernel& kernel, std::vector<Op>& ops, Location location)
      : Builder(kernel, ops, location), kernel_(kernel) {}

  Value number(double value, Type type);
  Value widened(Value value) { return cast(value, wide(kernel_, kernel_.type(value))); }
  Value times(Value a, Value b) { return apply(Opcode::multiply, {a, b}); }
  Value equal(Value a, Value b) { return apply(Opcode::equal, {a, b}); }
  /// Whether it is what a minimum or a maximum that includes it has found, as any NaN is.
  Value reaches(Value value, Value extreme);
  /// `value` where the condition holds, and otherwise 0.
  Value only(Value condition, Value value);

  Value load(int tensor, std::vector<Value> indices, bool is_masked = false);
  Op& store(int tensor, std::vector<Value> indices, Value value, bool is_masked = false);
  /// The sizes of a tensor's axes.
  std::vector<Value> extents(int tensor);
  /// Gives `no_value` as the condition for work that is always done.
  void when(Value condition, const std::function<void(Emitter&)>& work);
  /// A stage, unless the tensor is 0-d.
  void for_each_element(int tensor,
                        const std::function<void(Emitter&, const std::vector<Value>&)>& work);
  void fill(int tensor, Value value);
  void clear(int tensor) { fill(tensor, integer(0)); }

 private:
  Kernel& kernel_;
};

}  // namespace kiln::ir
