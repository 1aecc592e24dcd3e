// Copies operations, with new values for those that they define.
#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "ir/derivatives/declarations.hpp"

namespace kiln::ir::derivatives {

class Copier {
 public:
  /// Which of the operations that have an effect are copied.
  using Filter = std::function<bool(const Op&)>;

  Copier(Kernel& kernel, Declarations& declarations)
      : kernel_(kernel), declarations_(declarations) {}

  /// The latest copy of a value, or the value itself.
  Value operator[](Value original) const;
  std::vector<Value> operator[](std::span<const Value> originals) const;
  void rename(Value original, Value copy) { copies_[original] = copy; }
  Value define(Value original);

  /// A stage that is left with no effect and no result is dropped.
  void copy(std::span<const Op> ops, std::vector<Op>& into, const Filter& keeps = {});
  /// The operation without its blocks and its results.
  [[nodiscard]] Op heading(const Op& op) const;

 private:
  Kernel& kernel_;
  Declarations& declarations_;
  std::unordered_map<Value, Value> copies_;
};

}  // namespace kiln::ir::derivatives
