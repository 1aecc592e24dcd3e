#pragma once

#include <unordered_map>

#include "ir/kernel.hpp"

namespace kiln::ir {

/// Copies operations, and gives each value that they define a new name.
class Cloner {
 public:
  explicit Cloner(Kernel& kernel) : kernel_(kernel) {}

  /// Uses of `old` in later copies become uses of `by`.
  void map(Value old, Value by) { values_[old] = by; }
  [[nodiscard]] Value operator[](Value value) const;
  Op clone(const Op& op);
  Block clone(const Block& block);

 private:
  Kernel& kernel_;
  std::unordered_map<Value, Value> values_;
};

}  // namespace kiln::ir
