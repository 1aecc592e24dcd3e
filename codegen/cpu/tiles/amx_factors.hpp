// Lays out the factors of a bf16 `dot` as AMX loads them. It sums 32 products at a time, so a depth
// that is an odd multiple of 16 gets 16 more of zeros, in both factors.
#pragma once

#include "codegen/cpu/tiles/context.hpp"

namespace kiln::codegen::cpu {

/// The rows of an AMX register, and the words of 32 bits in each.
constexpr int amx_side = 16;

/// Rows x depth of bf16.
Buffer pack_left(TileContext& context, ir::Value factor);

/// Half the depth x columns of words. Each word has a column's elements from two successive rows.
Buffer pack_right(TileContext& context, ir::Value factor);

}  // namespace kiln::codegen::cpu
