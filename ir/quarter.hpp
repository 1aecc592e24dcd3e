// The 8-bit floats, as storage that rounds to nearest, ties to even, and saturates.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "kiln/dtype.hpp"

namespace kiln::ir {

/// A code is the seven bits below the sign.
struct QuarterFormat {
  static constexpr int nan_code = 0x7f;

  int mantissa_bits;
  int bias;
  int largest_code;
  /// If so, it has the code after the largest. Other codes past the largest are NaN.
  bool has_infinity;

  /// That of the least normal value, which the subnormal ones share.
  [[nodiscard]] constexpr int least_exponent() const { return 1 - bias; }

  [[nodiscard]] int exponent_of(double size) const {
    return std::max(std::ilogb(size), least_exponent());
  }

  /// The distance between neighbouring values of about this finite size.
  [[nodiscard]] double step_at(double size) const {
    return std::ldexp(1.0, exponent_of(size) - mantissa_bits);
  }

  [[nodiscard]] int code_of(double size) const {
    if (std::isinf(size)) return largest_code + (has_infinity ? 1 : 0);
    const int steps = static_cast<int>(std::nearbyint(size / step_at(size)));
    return std::min(((exponent_of(size) - least_exponent()) << mantissa_bits) + steps,
                    largest_code);
  }

  [[nodiscard]] float value_of(int code) const {
    using Limits = std::numeric_limits<float>;
    if (code > largest_code)
      return has_infinity && code == largest_code + 1 ? Limits::infinity() : Limits::quiet_NaN();
    const int binades = std::max((code >> mantissa_bits) - 1, 0);
    return std::ldexp(static_cast<float>(code - (binades << mantissa_bits)),
                      least_exponent() + binades - mantissa_bits);
  }

  [[nodiscard]] float largest() const { return value_of(largest_code); }
};

constexpr QuarterFormat format_of(DType quarter) {
  return quarter == DType::f8e4m3 ? QuarterFormat{3, 7, 0x7e, false}
                                  : QuarterFormat{2, 15, 0x7b, true};
}

template <DType dtype>
struct Float8 {
  std::uint8_t bits;

  static Float8 nearest(double value) {
    if (std::isnan(value)) return {QuarterFormat::nan_code};
    const int code = format_of(dtype).code_of(std::fabs(value));
    return {static_cast<std::uint8_t>(code | (std::signbit(value) ? 0x80 : 0))};
  }

  [[nodiscard]] float widen() const {
    const float size = format_of(dtype).value_of(bits & 0x7f);
    return bits >= 0x80 ? -size : size;
  }
};

}  // namespace kiln::ir
