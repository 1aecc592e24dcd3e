#include "ir/builder.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

bool only_moves_bits(Opcode code) {
  return code == Opcode::constant || code == Opcode::select || code == Opcode::bitcast;
}

/// Of the two f32 around an f64, the one whose last bit is 1. That is never a tie of a narrower
/// float, so rounding it again gives what rounding the f64 once would.
Value round_to_odd(Value exact, Builder& b) {
  const Value nearest = b.cast(exact, DType::f32);
  const Value back = b.cast(nearest, DType::f64);
  const auto one_if = [&](Opcode comparison, Value x, Value y) {
    return b.cast(b.apply(comparison, {x, y}), DType::u32);
  };
  const Value size = b.apply(Opcode::abs, {exact});
  const Value went_up = one_if(Opcode::less, size, b.apply(Opcode::abs, {back}));
  const Value bits = b.add(Opcode::bitcast, DType::u32, {nearest}).result();
  const Value truncated = b.apply(Opcode::subtract, {bits, went_up});
  const Value odd = b.apply(Opcode::bit_or, {truncated, one_if(Opcode::not_equal, back, exact)});
  return b.add(Opcode::bitcast, DType::f32, {odd}).result();
}

}  // namespace

Kernel widen_halves(Kernel kernel) {
  rewrite(kernel, kernel.body, [&](const Op& op, Builder& builder) {
    if (!is_arithmetic(op.code) || only_moves_bits(op.code)) return false;
    const DType from = kernel.dtype(op.operands[0]);
    const DType to = kernel.dtype(op.result());
    if (!is_narrow_float(from) && !is_narrow_float(to)) return false;
    // A GPU widens an 8-bit float to f16 first, so that cast stays whole.
    if (op.code == Opcode::cast && (from == to || (is_quarter(from) && to == DType::f16)))
      return false;
    std::vector<Value> operands;
    operands.reserve(op.operands.size());
    // An integer needs no such care: an 8-bit float saturates long before an f32 rounds.
    for (const Value operand : op.operands) {
      operands.push_back(from == DType::f64 && is_quarter(to) ? round_to_odd(operand, builder)
                                                              : builder.cast(operand, DType::f32));
    }
    const Value wide = op.code == Opcode::cast ? operands[0] : builder.apply(op.code, operands);
    builder.add(Opcode::cast, {wide}).results = op.results;
    return true;
  });
  return kernel;
}

}  // namespace kiln::ir
