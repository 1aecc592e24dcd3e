// The signature builder: the one place that decides what a call's arguments mean.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ir/kernel.hpp"
#include "src/signature/call.hpp"
#include "src/signature/layout.hpp"
#include "src/signature/order.hpp"
#include "src/signature/rule.hpp"

namespace kiln::signature {

enum class Purpose : std::uint8_t {
  run,
  /// Tensors may have null data.
  describe,
  /// And may be missing. A dimension that none gives is then -1.
  infer,
};

class Signature {
 public:
  /// `kernel` must outlive the signature.
  explicit Signature(const ir::Kernel& kernel);

  /// Throws ArgumentError, naming the argument. `call` borrows from `arguments`.
  void bind(std::span<const Argument> arguments, Purpose purpose, Call& call) const;

  /// Equal specializations of this kernel have equal hashes.
  [[nodiscard]] std::uint64_t hash(const ir::Specialization& specialization) const {
    std::uint64_t hash = 0;
    for (const DType type : specialization.types) hash = hash * 17 + static_cast<unsigned>(type);
    for (const std::size_t i : constant_dimensions_) hash = hash * 3 + specialization.dimensions[i];
    for (const std::size_t i : constants_) hash = hash * 3 + specialization.arguments[i].constant;
    return hash;
  }

 private:
  class Binder;

  const ir::Kernel& kernel_;
  /// One for each declared parameter.
  std::vector<Rule> rules_;
  /// What a call with no arguments would be bound to. Each member starts as a copy of these.
  std::vector<Bound> defaults_;
  std::vector<ir::Specialization::Argument> default_classes_;
  /// Bit i is set if parameter i cannot be left out.
  std::uint64_t required_ = 0;
  /// Likewise, if all members of a list must give it, or none.
  std::uint64_t given_alike_;
  std::size_t dimension_count_;
  OrderObservers order_observers_;
  bool needs_classifying_ = false;
  /// The parameters and the dimensions that are `const`.
  std::vector<std::size_t> constants_, constant_dimensions_;
  /// What each type variable stands for when no tensor of the call has it.
  std::vector<DType> fallback_types_;
};

}  // namespace kiln::signature
