// Interval arithmetic, as code. An interval is two i64, whatever the type of the value that it
// bounds; a bool counts as 0 or 1. A result that may have wrapped around is unbounded.
#pragma once

#include <optional>
#include <span>

#include "ir/builder.hpp"
#include "ir/ranges/ranges.hpp"

namespace kiln::ir {

class Intervals {
 public:
  Intervals(Kernel& kernel, Builder builder) : kernel_(kernel), b_(builder) {}

  /// Whether an i64 holds every value of the type.
  [[nodiscard]] bool can_bound(Type type) const;
  ValueRange anything(Type type);
  /// `first` where the condition is always true, `second` where it never is, and otherwise both.
  ValueRange choose(ValueRange condition, ValueRange first, ValueRange second);
  /// An operation's result. Its type, and those of its operands, must be ones that can be bounded.
  ValueRange apply(const Op& op, std::span<const ValueRange> operands);

 private:
  ValueRange compare(Opcode code, ValueRange x, ValueRange y);
  /// Gives nothing for an operation that has no rule.
  std::optional<ValueRange> compute(Opcode code, Type type, ValueRange x, ValueRange y);
  ValueRange remainder(ValueRange x, ValueRange y);
  ValueRange at_corners(Opcode code, ValueRange x, ValueRange y);
  /// Exact where each operand has one value, and unbounded elsewhere.
  ValueRange at_points(const Op& op, std::span<const ValueRange> operands);

  /// `range`, if `is_valid` and the type holds it.
  ValueRange checked(ValueRange range, Value is_valid, Type type);
  /// Whether the magnitude is less than 2^bits.
  Value is_within(ValueRange x, int bits);
  Value is_point(ValueRange x) { return b_.apply(Opcode::equal, {x.low, x.high}); }
  Value both(Value a, Value b) { return b_.apply(Opcode::logical_and, {a, b}); }
  Value select(Value condition, Value a, Value b) {
    return b_.apply(Opcode::select, {condition, a, b});
  }
  ValueRange select(Value condition, ValueRange a, ValueRange b) {
    return {select(condition, a.low, b.low), select(condition, a.high, b.high)};
  }
  ValueRange of_truths(Value always, Value sometimes) {
    return {b_.cast(always, DType::i64), b_.cast(sometimes, DType::i64)};
  }
  ValueRange opposite(ValueRange truth);

  Kernel& kernel_;
  Builder b_;
};

}  // namespace kiln::ir
