#include "codegen/cpu/imports.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "codegen/cpu/element_lock.hpp"

namespace kiln::codegen {
namespace {

/// A 16-bit float travels in the low bits of an SSE register, as the low half of a float would.
/// Not every compiler's runtime has the conversions, so they are here.
using Narrow = float;

template <typename Wide>
Narrow narrow(Wide wide) {
  constexpr int fraction_bits = 10;
  constexpr int lowest_exponent = -14;
  constexpr std::uint32_t infinity = 0x7c00;
  const double magnitude = std::fabs(wide);
  std::uint32_t bits = infinity;
  if (std::isnan(magnitude)) {
    bits |= 1U << (fraction_bits - 1);
  } else if (std::isfinite(magnitude)) {
    // The significand's leading bit, and any carry from rounding, add into the exponent field.
    const int exponent =
        magnitude == 0 ? lowest_exponent : std::max(std::ilogb(magnitude), lowest_exponent);
    const double significand = std::nearbyint(std::ldexp(magnitude, fraction_bits - exponent));
    const auto field = static_cast<std::uint32_t>(exponent - lowest_exponent) << fraction_bits;
    bits = std::min(field + static_cast<std::uint32_t>(significand), infinity);
  }
  return std::bit_cast<Narrow>(bits | (std::signbit(wide) ? 0x8000U : 0U));
}

float widen_half(Narrow half) {
  const auto bits = std::bit_cast<std::uint32_t>(half);
  const std::uint32_t sign = (bits & 0x8000) << 16;
  const std::uint32_t rest = (bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | rest | 0x7f800000);
  return std::bit_cast<float>(sign | rest) * 0x1p112F;
}

struct Import {
  template <typename Function>
  Import(std::string_view symbol, Function* function)
      : name(symbol), address(reinterpret_cast<void*>(function)) {}

  std::string_view name;
  void* address;
};

}  // namespace

void* find_import(std::string_view name) {
  // x86-64-v2 rounds to integers and takes square roots by itself, but has no fma and no f16.
  const Import imports[] = {
      {"memcpy", &::memcpy},
      {"memmove", &::memmove},
      {"memset", &::memset},
      {"fmaf", &::fmaf},
      {"fma", static_cast<double (*)(double, double, double)>(&::fma)},
      {"__extendhfsf2", &widen_half},
      {"__truncsfhf2", &narrow<float>},
      {"__truncdfhf2", &narrow<double>},
      {"kiln_lock_element", &cpu::lock_element},
      {"kiln_unlock_element", &cpu::unlock_element},
  };
  for (const Import& import : imports) {
    if (import.name == name) return import.address;
  }
  return nullptr;
}

}  // namespace kiln::codegen
