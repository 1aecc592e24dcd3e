#pragma once

#include "codegen/cpu/tiles/context.hpp"

namespace kiln::codegen::cpu {

/// Whether neighbours in a row of a read or a write, or `down` a column, are neighbours in memory.
/// Unlike Op::run it asks for no alignment, which a CPU does not need.
bool are_adjacent(const TileContext& context, const ir::Op& access, bool down);

}  // namespace kiln::codegen::cpu
