#include "tools/cli/fill.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "ir/scalar.hpp"

namespace kiln::cli {
namespace {

/// Up to here a double, and so a Fill, holds every integer.
constexpr double exact_limit = 0x1p53;

bool is_constant(Fill fill) { return !(fill.low < fill.high); }

double value_at(Fill fill, std::uint64_t random) {
  const double fraction = static_cast<double>(static_cast<std::int64_t>(random >> 11)) * 0x1p-53;
  return fill.low + (fill.high - fill.low) * fraction;
}

template <typename Element, typename Make>
void generate_each(std::uint64_t seed, std::span<std::byte> into, const Make& from_random) {
  for (std::size_t i = 0; i < into.size() / sizeof(Element); ++i) {
    const auto element = static_cast<Element>(from_random(derive_seed(seed, i)));
    std::memcpy(into.data() + i * sizeof(Element), &element, sizeof(Element));
  }
}

void generate_constant(double value, DType dtype, std::span<std::byte> into) {
  ir::Scalar::from_double(dtype, value).store(into.data());
  for (std::size_t done = size_of(dtype); done < into.size(); done *= 2) {
    std::memcpy(into.data() + done, into.data(), std::min(done, into.size() - done));
  }
}

/// Rounding to a narrow float in software is slow, and it has few values: draw from a table.
template <typename Bits>
void generate_narrow(Fill fill, DType dtype, std::uint64_t seed, std::span<std::byte> into) {
  constexpr int table_bits = 12;
  std::array<Bits, std::size_t{1} << table_bits> table{};
  for (std::uint64_t i = 0; i < table.size(); ++i) {
    ir::Scalar::from_double(dtype, value_at(fill, i << (64 - table_bits))).store(&table[i]);
  }
  generate_each<Bits>(seed, into, [&](auto random) { return table[random % table.size()]; });
}

void generate_integers(Fill fill, DType dtype, std::uint64_t seed, std::span<std::byte> into) {
  const auto low = static_cast<std::uint64_t>(static_cast<std::int64_t>(fill.low));
  const auto count = static_cast<std::uint64_t>(static_cast<std::int64_t>(fill.high)) - low;
  const auto draw = [&](std::uint64_t random) { return low + random % count; };
  switch (size_of(dtype)) {
    case 1: return generate_each<std::uint8_t>(seed, into, draw);
    case 2: return generate_each<std::uint16_t>(seed, into, draw);
    case 4: return generate_each<std::uint32_t>(seed, into, draw);
    default: return generate_each<std::uint64_t>(seed, into, draw);
  }
}

}  // namespace

Fill default_fill(DType dtype) {
  if (ir::is_float(dtype)) return {-1, 1};
  return {0, dtype == DType::boolean ? 2.0 : 100.0};
}

bool fits(Fill fill, DType dtype) {
  if (ir::is_float(dtype))
    return ir::is_in_range(fill.low, dtype) && ir::is_in_range(fill.high, dtype);
  const auto is_value = [&](double value) {
    return std::trunc(value) == value && std::abs(value) < exact_limit &&
           ir::fits(static_cast<std::int64_t>(value), dtype);
  };
  return is_value(fill.low) && is_value(is_constant(fill) ? fill.high : fill.high - 1);
}

void generate(Fill fill, DType dtype, std::uint64_t seed, std::span<std::byte> into) {
  if (into.empty()) return;
  if (is_constant(fill)) return generate_constant(fill.low, dtype, into);
  if (!ir::is_float(dtype)) return generate_integers(fill, dtype, seed, into);
  const auto draw = [&](std::uint64_t random) { return value_at(fill, random); };
  if (dtype == DType::f64) return generate_each<double>(seed, into, draw);
  if (dtype == DType::f32) return generate_each<float>(seed, into, draw);
  if (ir::is_half(dtype)) return generate_narrow<std::uint16_t>(fill, dtype, seed, into);
  generate_narrow<std::uint8_t>(fill, dtype, seed, into);
}

// Output number `salt` of the SplitMix64 generator.
std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t salt) {
  std::uint64_t bits = seed + (salt + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace kiln::cli
