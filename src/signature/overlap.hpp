// Whether views share memory. Views that merely interleave, such as two columns, do not.
#pragma once

#include <cstdint>

#include "kiln/tensor.hpp"

namespace kiln::signature {

/// The bytes from a tensor's lowest element to the end of its highest.
struct Footprint {
  std::uintptr_t begin = 0, end = 0;
  const Tensor* tensor = nullptr;
  std::uint32_t member = 0;
  std::uint16_t parameter = 0;
  bool is_written = false;
};

inline constexpr auto starts_before = [](const Footprint& a, const Footprint& b) {
  return a.begin < b.begin;
};

Footprint strided_footprint_of(const Tensor& tensor);

/// The tensor must not be empty.
inline Footprint footprint_of(const Tensor& tensor) {
  if (!tensor.is_contiguous()) return strided_footprint_of(tensor);
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data());
  return {address, address + tensor.size() * size_of(tensor.dtype()), &tensor};
}

// Both are exact, except that strides contrived to make the search long count as overlapping.
bool overlaps_itself(const Tensor& tensor);
bool overlap(const Footprint& a, const Footprint& b);

/// Whether they overlap, and one is written.
inline bool conflict(const Footprint& a, const Footprint& b) {
  return b.begin < a.end && a.begin < b.end && (a.is_written || b.is_written) && overlap(a, b);
}

}  // namespace kiln::signature
