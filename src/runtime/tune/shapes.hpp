// The classes of shapes that are tuned apart.
#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/kernel.hpp"

namespace kiln::runtime::tune {

/// Sizes that round up to one power of two are alike.
inline int class_of(std::int64_t size) {
  return size == 0 ? 0 : 1 + static_cast<int>(std::bit_width(static_cast<std::uint64_t>(size - 1)));
}

/// Such as "m<=4096 n<=128", for a call's dimensions. Those that are 0, or 1 on an optional axis,
/// are left out, so that the text still fits when a kernel gains such parameters or axes.
std::string describe_shapes(const ir::Kernel& kernel, std::span<const std::int64_t> dimensions);
/// The class of each dimension. Throws Error.
std::vector<int> read_shapes(const ir::Kernel& kernel, std::string_view text);

}  // namespace kiln::runtime::tune
