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
inline constexpr std::size_t inlined_size = 800'000;
inline constexpr std::size_t parameters = 64;
/// Values in the message of a `require`.
inline constexpr std::size_t message_values = 60;
/// Of a read and a write of one tensor in one grid, each of which is checked for a race.
inline constexpr std::size_t access_pairs = 1 << 14;
/// Iterations of the loops round stages, over a kernel.
inline constexpr int stage_iterations = 256;
inline constexpr int tile_size = 1 << 18;

}  // namespace kiln::ir::limits
