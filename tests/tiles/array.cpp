#include "tests/tiles/array.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "ir/half.hpp"
#include "ir/scalar.hpp"

namespace kiln::test {
namespace {

constexpr std::size_t guard_bytes = 1024;
constexpr std::byte poison{0xff};

/// Calls `visit` with each element's position in `values`, and its first byte.
template <typename Visitor>
void for_each_place(const Array& array, const Visitor& visit) {
  const Sizes strides = array.strides();
  const std::size_t size = size_of(array.dtype);
  Sizes index(strides.size());
  std::size_t byte = array.lead();
  for (std::size_t i = 0; i < array.values.size(); ++i) {
    visit(i, byte);
    for (std::size_t axis = index.size(); axis-- > 0; index[axis] = 0) {
      byte += strides[axis] * size;
      if (++index[axis] < array.shape[axis]) break;
      byte -= array.shape[axis] * strides[axis] * size;
    }
  }
}

std::uint64_t bits_of(double value, DType dtype) {
  const auto narrow = static_cast<float>(value);
  switch (dtype) {
    case DType::f8e4m3:
    case DType::f8e5m2: return ir::Scalar::from_double(dtype, value).bits;
    case DType::f16: return ir::Float16::nearest(narrow).bits;
    case DType::bf16: return ir::BFloat16::nearest(narrow).bits;
    case DType::f32: return std::bit_cast<std::uint32_t>(narrow);
    case DType::f64: return std::bit_cast<std::uint64_t>(value);
    default: return static_cast<std::int64_t>(value);
  }
}

}  // namespace

double rounded(double value, DType dtype) {
  const auto narrow = static_cast<float>(value);
  if (ir::is_quarter(dtype)) return ir::Scalar::from_double(dtype, value).to_double();
  if (dtype == DType::f16) return ir::Float16::nearest(narrow).widen();
  if (dtype == DType::bf16) return ir::BFloat16::nearest(narrow).widen();
  return dtype == DType::f32 ? narrow : value;
}

Array Array::filled(DType dtype, const Sizes& shape, double value) {
  const auto count = std::accumulate(shape.begin(), shape.end(), 1L, std::multiplies());
  return {dtype, shape, std::vector(count, value)};
}

Array Array::normal(DType dtype, const Sizes& shape, unsigned seed) {
  Array array = filled(dtype, shape, 0);
  std::mt19937 random(seed);
  std::normal_distribution<float> distribution;
  for (double& value : array.values) value = rounded(distribution(random), dtype);
  return array;
}

Array Array::integers(DType dtype, const Sizes& shape, int least, int most, unsigned seed) {
  Array array = filled(dtype, shape, 0);
  std::mt19937 random(seed);
  for (double& value : array.values)
    value = least + static_cast<int>(random() % (most - least + 1));
  return array;
}

Sizes Array::strides() const {
  Sizes inner_first(shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  if (layout == Layout::transposed && shape.size() > 1) std::swap(inner_first[0], inner_first[1]);
  if (layout == Layout::interleaved && shape.size() > 2) std::swap(inner_first[1], inner_first[2]);
  Sizes result(shape.size());
  std::int64_t stride = 1;
  for (const std::int64_t axis : inner_first) {
    result[axis] = stride;
    const std::int64_t gap = axis == inner_first[0] ? 24 : 1;
    stride *= shape[axis] + (layout == Layout::sliced ? gap : 0);
  }
  return result;
}

std::size_t Array::lead() const {
  return guard_bytes + (layout == Layout::misaligned ? size_of(dtype) : 0);
}

std::vector<std::byte> Array::encode() const {
  const Sizes steps = strides();
  std::int64_t span = 1;
  for (std::size_t i = 0; i < shape.size(); ++i) span += std::max(shape[i] - 1, 0L) * steps[i];
  std::vector bytes(lead() + span * size_of(dtype) + guard_bytes, poison);
  for_each_place(*this, [&](std::size_t i, std::size_t byte) {
    const std::uint64_t bits = bits_of(values[i], dtype);
    std::memcpy(&bytes[byte], &bits, size_of(dtype));
  });
  return bytes;
}

bool Array::decode(std::vector<std::byte> bytes) {
  for_each_place(*this, [&](std::size_t i, std::size_t byte) {
    const ir::Scalar scalar = ir::Scalar::load(dtype, &bytes[byte]);
    values[i] = ir::is_float(dtype) ? scalar.to_double() : static_cast<double>(scalar.to_integer());
    std::fill_n(&bytes[byte], size_of(dtype), poison);
  });
  return std::all_of(bytes.begin(), bytes.end(), [](std::byte byte) { return byte == poison; });
}

std::string mismatch(const Array& got, std::span<const double> expected, double absolute,
                     double relative) {
  std::size_t wrong = 0;
  std::size_t worst = 0;
  double largest = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double value = got.values.at(i);
    if (value == expected[i] || (std::isnan(value) && std::isnan(expected[i]))) continue;
    const double error = std::isnan(value - expected[i]) ? HUGE_VAL : std::abs(value - expected[i]);
    if (std::isfinite(error) && error <= absolute + relative * std::abs(expected[i])) continue;
    ++wrong;
    if (error <= largest) continue;
    largest = error;
    worst = i;
  }
  if (wrong == 0) return {};
  Sizes index(got.shape.size());
  auto rest = static_cast<std::int64_t>(worst);
  for (std::size_t axis = index.size(); axis-- > 0; rest /= got.shape[axis]) {
    index[axis] = rest % got.shape[axis];
  }
  return fmt::format("{} of {} wrong; [{}] is {:.8g}, not {:.8g} within {:.2g}", wrong,
                     expected.size(), fmt::join(index, ","), got.values[worst], expected[worst],
                     absolute + relative * std::abs(expected[worst]));
}

}  // namespace kiln::test
