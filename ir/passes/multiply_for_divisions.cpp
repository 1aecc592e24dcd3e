#include "ir/builder.hpp"
#include "ir/dependence.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

/// Granlund and Montgomery's division by an invariant integer, for any u32 but a divisor of 0.
Value unsigned_quotient(Value dividend, Value divisor, Builder& b) {
  const auto u32 = [&](int value) { return b.integer(value, DType::u32); };
  const Value bits = b.apply(
      Opcode::subtract,
      {u32(32), b.apply(Opcode::leading_zeros, {b.apply(Opcode::subtract, {divisor, u32(1)})})});
  const Value wide = b.cast(divisor, DType::u64);
  const Value power =
      b.apply(Opcode::shift_left, {b.integer(1, DType::u64), b.cast(bits, DType::u64)});
  const Value excess = b.apply(
      Opcode::shift_left, {b.apply(Opcode::subtract, {power, wide}), b.integer(32, DType::u64)});
  const Value factor =
      b.apply(Opcode::add, {b.cast(b.apply(Opcode::divide, {excess, wide}), DType::u32), u32(1)});
  const Value first_shift = b.apply(Opcode::min, {bits, u32(1)});

  const Value high = b.apply(Opcode::multiply_high, {dividend, factor});
  const Value half =
      b.apply(Opcode::shift_right, {b.apply(Opcode::subtract, {dividend, high}), first_shift});
  return b.apply(Opcode::shift_right, {b.apply(Opcode::add, {high, half}),
                                       b.apply(Opcode::subtract, {bits, first_shift})});
}

/// The same for an i32, by the size of the divisor.
Value signed_quotient(Value dividend, Value divisor, Builder& b) {
  const auto u64 = [&](int value) { return b.integer(value, DType::u64); };
  const Value size = b.cast(b.cast(b.apply(Opcode::abs, {divisor}), DType::u32), DType::u64);
  const Value below = b.apply(Opcode::max, {b.apply(Opcode::subtract, {size, u64(1)}), u64(1)});
  const Value shift = b.apply(Opcode::subtract, {u64(63), b.apply(Opcode::leading_zeros, {below})});
  const Value power = b.apply(Opcode::shift_left, {u64(1), b.apply(Opcode::add, {shift, u64(32)})});
  // The cast takes 2^32 from the factor, and adding the dividend makes up for that.
  const Value factor =
      b.cast(b.apply(Opcode::add, {b.apply(Opcode::divide, {power, size}), u64(1)}), DType::i32);

  const Value high =
      b.apply(Opcode::add, {b.apply(Opcode::multiply_high, {dividend, factor}), dividend});
  return b.apply(Opcode::subtract,
                 {b.apply(Opcode::shift_right, {high, b.cast(shift, DType::i32)}),
                  b.apply(Opcode::shift_right, {dividend, b.integer(31, DType::i32)})});
}

Value quotient(Value dividend, Value divisor, DType dtype, Builder& b) {
  // 0 for a divisor of 0, which makes the quotient 0 as well.
  const Value at_most_one = b.apply(Opcode::min, {divisor, b.integer(1, dtype)});
  if (dtype == DType::u32)
    return b.apply(Opcode::multiply, {unsigned_quotient(dividend, divisor, b), at_most_one});
  return b.apply(Opcode::multiply, {signed_quotient(dividend, divisor, b),
                                    b.apply(Opcode::max, {at_most_one, b.integer(-1, dtype)})});
}

}  // namespace

Kernel multiply_for_divisions(Kernel kernel) {
  const Dependences dependences(kernel);
  rewrite(kernel, kernel.body, [&](const Op& op, Builder& b) {
    if (op.code != Opcode::divide && op.code != Opcode::remainder) return false;
    const Value dividend = op.operands[0];
    const Value divisor = op.operands[1];
    const DType dtype = kernel.dtype(divisor);
    const Dependence of_divisor = dependences[divisor];
    if ((dtype != DType::i32 && dtype != DType::u32) || dependences[dividend].is_uniform() ||
        !of_divisor.is_uniform() || of_divisor.is_constant() || of_divisor.on(Dependence::memory)) {
      return false;
    }
    const Value whole = quotient(dividend, divisor, dtype, b);
    if (op.code == Opcode::remainder)
      b.apply(Opcode::subtract, {dividend, b.apply(Opcode::multiply, {whole, divisor})});
    b.rename_last(op.result());
    return true;
  });
  return kernel;
}

}  // namespace kiln::ir
