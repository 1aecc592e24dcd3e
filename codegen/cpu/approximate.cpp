#include "codegen/cpu/approximate.hpp"

#include <bit>
#include <cmath>
#include <numbers>
#include <tuple>

namespace kiln::codegen::cpu {
namespace {

using std::numbers::ln2;

Operand real(const Operand& model, double value) {
  const std::uint64_t bits = model.type.dtype == DType::f64
                                 ? std::bit_cast<std::uint64_t>(value)
                                 : std::bit_cast<std::uint32_t>(static_cast<float>(value));
  return constant({model.type.dtype, bits}, model.type.lanes);
}

/// Keeps a NaN.
Operand at_most(Function& f, const Operand& x, double limit) {
  return f.select(f.compare("fcmp ogt", x, real(x, limit)), real(x, limit), x);
}

Operand polynomial(Function& f, const Operand& x, int degree, double (*coefficient)(int)) {
  Operand sum = real(x, coefficient(degree));
  while (degree-- > 0) sum = f.intrinsic("fmuladd", {sum, x, real(x, coefficient(degree))});
  return sum;
}

/// x = n + fraction, for the nearest integer n.
struct Power {
  /// n, where a float has its exponent.
  Operand exponent;
  Operand fraction;
  /// (2^fraction - 1) / fraction, by its Taylor series.
  Operand slope;
};

Power split_power(Function& f, const Operand& x) {
  const int precision = x.type.dtype == DType::f64 ? 52 : 23;
  // Adding this rounds to an integer, and leaves that in the low bits.
  const Operand shifter = real(x, std::ldexp(1.5, precision));
  const Operand shifted = f.binary("fadd", x, shifter);
  const Operand bits = f.convert("bitcast", shifted, x.type.as_bits().dtype);
  const Operand fraction = f.binary("fsub", x, f.binary("fsub", shifted, shifter));
  return {f.binary("shl", bits, integer(precision, bits.type)), fraction,
          polynomial(f, fraction, 6, [](int k) {
            double term = 1;
            for (int i = 1; i <= k + 1; ++i) term *= ln2 / i;
            return term;
          })};
}

Operand scale(Function& f, const Operand& x, const Operand& exponent) {
  const Operand bits = f.convert("bitcast", x, exponent.type.dtype);
  return f.convert("bitcast", f.binary("add", bits, exponent), x.type.dtype);
}

Operand exp2(Function& f, const Operand& x) {
  const auto [exponent, fraction, slope] = split_power(f, at_most(f, x, 128));
  const Operand power = scale(f, f.intrinsic("fmuladd", {slope, fraction, real(x, 1)}), exponent);
  const Operand zero_or_nan = f.select(f.compare("fcmp olt", x, real(x, 0)), real(x, 0), x);
  return f.select(f.compare("fcmp oge", x, real(x, -126)), power, zero_or_nan);
}

// With x = 2^n m and m near 1, this is n + 2 atanh((m - 1) / (m + 1)) / ln 2.
Operand log2(Function& f, const Operand& narrow) {
  const Operand x = f.convert("fpext", narrow, DType::f64);
  const Operand bits = f.convert("bitcast", x, DType::i64);
  const Operand least = f.convert("bitcast", real(x, std::numbers::sqrt2 / 2), DType::i64);
  const Operand n = f.binary("ashr", f.binary("sub", bits, least), integer(52, bits.type));
  const Operand m = scale(f, x, f.binary("mul", n, integer(-(std::int64_t{1} << 52), bits.type)));
  const Operand s =
      f.binary("fdiv", f.binary("fsub", m, real(x, 1)), f.binary("fadd", m, real(x, 1)));
  const Operand series =
      polynomial(f, f.binary("fmul", s, s), 4, [](int k) { return 2 / ((2 * k + 1) * ln2); });
  const Operand whole = f.convert("sitofp", f.convert("trunc", n, DType::i32), DType::f64);
  Operand result = f.convert("fptrunc", f.intrinsic("fmuladd", {s, series, whole}), DType::f32);
  for (const auto& [test, bound, value] : {std::tuple{"fcmp oeq", HUGE_VAL, HUGE_VAL},
                                           {"fcmp oeq", 0.0, -HUGE_VAL},
                                           {"fcmp ult", 0.0, std::nan("")}}) {
    result = f.select(f.compare(test, narrow, real(narrow, bound)), real(narrow, value), result);
  }
  return result;
}

// With e = exp(2 |x|) - 1, which nothing cancels in near 0, this is e / (e + 2).
Operand tanh(Function& f, const Operand& narrow) {
  const Operand x = f.convert("fpext", at_most(f, f.intrinsic("fabs", {narrow}), 10), DType::f64);
  const auto [exponent, fraction, slope] = split_power(f, f.binary("fmul", x, real(x, 2 / ln2)));
  const Operand power = scale(f, real(x, 1), exponent);
  const Operand e = f.intrinsic(
      "fmuladd", {power, f.binary("fmul", slope, fraction), f.binary("fsub", power, real(x, 1))});
  const Operand size = f.binary("fdiv", e, f.binary("fadd", e, real(x, 2)));
  return f.intrinsic("copysign", {f.convert("fptrunc", size, DType::f32), narrow});
}

}  // namespace

Operand approximate(Function& f, ir::Opcode code, const Operand& x) {
  if (code == ir::Opcode::fast_exp2) return exp2(f, x);
  return code == ir::Opcode::fast_log2 ? log2(f, x) : tanh(f, x);
}

}  // namespace kiln::codegen::cpu
