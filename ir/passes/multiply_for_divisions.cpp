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

Value quotient(Value dividend, Value divisor, DType dtype, Builder& b) {
  const auto size = [&](Value value) {
    return is_signed(dtype) ? b.cast(b.apply(Opcode::abs, {value}), DType::u32) : value;
  };
  // 0 for a divisor of 0, which makes the quotient 0 as well.
  const auto sign = [&](Value value) {
    const Value at_most_one = b.apply(Opcode::min, {value, b.integer(1, dtype)});
    return is_signed(dtype) ? b.apply(Opcode::max, {at_most_one, b.integer(-1, dtype)})
                            : at_most_one;
  };
  Value result = b.cast(unsigned_quotient(size(dividend), size(divisor), b), dtype);
  result = b.apply(Opcode::multiply, {result, sign(divisor)});
  return is_signed(dtype) ? b.apply(Opcode::multiply, {result, sign(dividend)}) : result;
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
