// Bounds that keep any text, however it was made, from exhausting time, memory or the stack.
#pragma once

#include <cstddef>

namespace kiln::ir::limits {

inline constexpr std::size_t source_bytes = std::size_t{1} << 20;
inline constexpr std::size_t name_bytes = 128;
inline constexpr std::size_t files = 64;
/// Of blocks and expressions in the text; and again, with every call inlined.
inline constexpr int nesting = 128;
inline constexpr int inlined_nesting = 256;
/// Expressions and statements in a file, with every call inlined.
inline constexpr std::size_t inlined_size = 250'000;
inline constexpr std::size_t parameters = 64;
inline constexpr int tile_size = 1 << 16;

}  // namespace kiln::ir::limits
