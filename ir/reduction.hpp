// The one order in which every target sums, so that every target gets the same bits.
//
// Within a block or a chunk, neighbours are joined in pairs, level by level, with the combiner's
// identity in place of missing elements. A global reduction then lists the chunks' results, member
// after member, folds result k into accumulator k % reduction_width, and joins those in pairs.
#pragma once

#include <cstdint>
#include <span>

#include "ir/evaluate.hpp"

namespace kiln::ir {

inline constexpr std::int64_t reduction_chunk = 2048;
inline constexpr std::int64_t reduction_width = 1024;

/// The size of `values` is a power of two. They are overwritten.
std::uint64_t join_in_pairs(Evaluator combine, std::span<std::uint64_t> values);

/// The total of `count` chunks' results, which lie `stride` words apart.
std::uint64_t join_chunks(Opcode combiner, DType dtype, const std::uint64_t* results,
                          std::int64_t count, std::int64_t stride);

}  // namespace kiln::ir
