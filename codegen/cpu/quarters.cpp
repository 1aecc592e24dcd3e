#include "codegen/cpu/quarters.hpp"

#include <cmath>

#include "ir/quarter.hpp"

namespace kiln::codegen::cpu {
namespace {

constexpr int f32_mantissa_bits = 23;
constexpr int f32_bias = 127;
constexpr int f32_infinity = 0x7f80'0000;

Operand with(Function& f, std::string_view instruction, const Operand& a, std::int64_t b) {
  return f.binary(instruction, a, integer(b, a.type));
}

Operand holds(Function& f, std::string_view predicate, const Operand& a, std::int64_t b) {
  return f.compare(predicate, a, integer(b, a.type));
}

Operand real(double value, int lanes) {
  return constant(ir::Scalar::from_double(DType::f32, value), lanes);
}

Operand bits_of(Function& f, const Operand& x) { return f.convert("bitcast", x, DType::i32); }

/// What the bits of a normal value gain in f32, once the mantissas line up.
int rebias(const ir::QuarterFormat& format) {
  return (f32_bias - format.bias) << f32_mantissa_bits;
}

}  // namespace

Operand widen_quarter(Function& f, const Operand& x) {
  const ir::QuarterFormat format = ir::format_of(x.type.dtype);
  const Operand bits = f.convert("zext", x, DType::i32);
  const Operand code = with(f, "and", bits, 0x7f);
  const Operand shifted = with(f, "shl", code, f32_mantissa_bits - format.mantissa_bits);
  const Operand normal = with(f, "add", shifted, rebias(format));
  const Operand subnormal = bits_of(f, f.binary("fmul", f.convert("sitofp", code, DType::f32),
                                                real(format.step_at(0), x.type.lanes)));
  Operand size = f.select(holds(f, "icmp slt", code, 1 << format.mantissa_bits), subnormal, normal);
  size = f.select(holds(f, "icmp sgt", code, format.largest_code),
                  with(f, "or", shifted, f32_infinity), size);
  const Operand sign = with(f, "shl", with(f, "and", bits, 0x80), 24);
  return f.convert("bitcast", f.binary("or", size, sign), DType::f32);
}

Operand nearest_quarter(Function& f, const Operand& x, DType to) {
  const ir::QuarterFormat format = ir::format_of(to);
  const int dropped = f32_mantissa_bits - format.mantissa_bits;
  const Operand size = f.intrinsic("fabs", {x});
  const Operand bits = bits_of(f, size);
  const auto number = [&](int value) { return integer(value, bits.type); };

  const Operand is_odd = with(f, "and", with(f, "lshr", bits, dropped), 1);
  const Operand rebiased = with(f, "add", bits, (1 << (dropped - 1)) - 1 - rebias(format));
  const Operand normal = with(f, "lshr", f.binary("add", rebiased, is_odd), dropped);
  // The last bit of this sum is worth one subnormal step, so the addition does the rounding.
  const Operand anchor = real(std::ldexp(format.step_at(0), f32_mantissa_bits), x.type.lanes);
  const Operand subnormal = with(f, "and", bits_of(f, f.binary("fadd", size, anchor)), 0x7f);

  const int least_normal = rebias(format) + (1 << f32_mantissa_bits);
  Operand code = f.select(holds(f, "icmp slt", bits, least_normal), subnormal,
                          f.intrinsic("smin", {normal, number(format.largest_code)}));
  if (format.has_infinity) {
    code = f.select(holds(f, "icmp eq", bits, f32_infinity), number(format.largest_code + 1), code);
  }
  code = f.binary("or", code, with(f, "and", with(f, "lshr", bits_of(f, x), 24), 0x80));
  code = f.select(f.compare("fcmp uno", x, x), number(ir::QuarterFormat::nan_code), code);
  return f.convert("trunc", code, to);
}

}  // namespace kiln::codegen::cpu
