// A tensor's values as doubles, and the layout in which a test hands them to a kernel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kiln/dtype.hpp"

namespace kiln::test {

using Sizes = std::vector<std::int64_t>;

enum class Layout : std::uint8_t {
  dense,
  /// The two axes before the last change places, as in [batch, length, heads, dim].
  interleaved,
  /// A slice of a larger tensor, along every axis.
  sliced,
  /// Dense, but starting one element past an aligned address.
  misaligned,
  /// The last two axes change places.
  transposed,
};

double rounded(double value, DType dtype);

struct Array {
  DType dtype = DType::f32;
  Sizes shape;
  /// In row-major order. The dtype holds each exactly.
  std::vector<double> values;
  Layout layout = Layout::dense;

  static Array filled(DType dtype, const Sizes& shape, double value);
  static Array normal(DType dtype, const Sizes& shape, unsigned seed);
  /// Whole numbers from `least` to `most`, whose sums are exact in any order.
  static Array integers(DType dtype, const Sizes& shape, int least, int most, unsigned seed);

  [[nodiscard]] Array in(Layout other) && {
    layout = other;
    return std::move(*this);
  }

  [[nodiscard]] Sizes strides() const;
  /// The bytes before the first element.
  [[nodiscard]] std::size_t lead() const;
  /// The elements in their places, with poison, which is NaN as a float, around and between them.
  [[nodiscard]] std::vector<std::byte> encode() const;
  /// Takes the values from such bytes. False if any of the poison has changed.
  bool decode(std::vector<std::byte> bytes);
};

/// Says where `got` is furthest from `expected`, if by more than absolute + relative * |expected|.
std::string mismatch(const Array& got, std::span<const double> expected, double absolute = 0,
                     double relative = 0);

}  // namespace kiln::test
