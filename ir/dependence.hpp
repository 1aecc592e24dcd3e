// What each value may change with. It decides where the value is computed, and what is legal.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ir/kernel.hpp"

namespace kiln::ir {

/// A set of causes. A value with none is known when the kernel is compiled.
class Dependence {
 public:
  enum Cause : std::uint8_t {
    /// The call's run-time arguments.
    call = 1,
    /// Which member of a list this is.
    member = 2,
    /// A tensor's contents, which only the device can read.
    memory = 4,
    /// The block of an `each`, or the program of a `grid`.
    block = 8,
    /// The element of an `each`, or the contents of a tile.
    element = 16,
  };

  Dependence() = default;
  explicit Dependence(unsigned causes) : causes_(causes) {}

  /// Whether it has any of `causes`.
  [[nodiscard]] bool on(unsigned causes) const { return (causes_ & causes) != 0; }
  [[nodiscard]] bool is_constant() const { return !on(call | memory | block | element); }
  /// Whether all of a stage's work on one member sees the same value.
  [[nodiscard]] bool is_uniform() const { return !on(block | element); }
  [[nodiscard]] Dependence without(unsigned causes) const { return Dependence(causes_ & ~causes); }

  Dependence operator|(Dependence other) const { return Dependence(causes_ | other.causes_); }
  friend bool operator==(Dependence, Dependence) = default;

 private:
  unsigned causes_ = 0;
};

class Dependences {
 public:
  explicit Dependences(const Kernel& kernel) : Dependences(kernel, kernel.body) {}
  /// For a part of the kernel. Values from outside it count as uniform.
  Dependences(const Kernel& kernel, const Block& part);

  Dependence operator[](Value value) const { return of_[value]; }
  [[nodiscard]] Dependence of_all(std::span<const Value> values) const;
  /// What decides whether, and how often, the blocks of a branch or a loop run.
  [[nodiscard]] Dependence of_control(const Op& op) const;

 private:
  std::vector<Dependence> of_;
};

}  // namespace kiln::ir
