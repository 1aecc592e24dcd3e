// The 16-bit floats, as storage that rounds to nearest, ties to even.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace kiln::ir {

struct BFloat16 {
  std::uint16_t bits;

  static BFloat16 nearest(float value) {
    if (std::isnan(value)) return {0x7fff};
    const auto wide = std::bit_cast<std::uint32_t>(value);
    return {static_cast<std::uint16_t>((wide + 0x7fff + ((wide >> 16) & 1)) >> 16)};
  }

  [[nodiscard]] float widen() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
};

struct Float16 {
  std::uint16_t bits;

  static Float16 nearest(float value) {
    if (std::isnan(value)) return {0x7fff};
    const float size = std::fabs(value);
    std::uint32_t result = 0x7c00;
    if (size < 0x1p-14F) {
      result = static_cast<std::uint32_t>(std::nearbyint(size * 0x1p24F));
    } else if (size < 65520) {
      const std::uint32_t rebiased = std::bit_cast<std::uint32_t>(size) - ((127 - 15) << 23);
      result = (rebiased + 0xfff + ((rebiased >> 13) & 1)) >> 13;
    }
    return {static_cast<std::uint16_t>(result | (std::signbit(value) ? 0x8000 : 0))};
  }

  [[nodiscard]] float widen() const {
    const std::uint32_t rest = bits & 0x7fffU;
    const std::uint32_t rebias = rest >= 0x7c00 ? 255 - 31 : 127 - 15;
    const float size = rest < 0x400 ? static_cast<float>(rest) * 0x1p-24F
                                    : std::bit_cast<float>((rest << 13) + (rebias << 23));
    return bits >= 0x8000 ? -size : size;
  }
};

}  // namespace kiln::ir
