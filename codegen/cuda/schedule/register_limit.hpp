#pragma once

#include "codegen/cuda/schedule/grid.hpp"

namespace kiln::codegen::cuda {

/// The blocks that ptxas must make room for on one processor, or 0 to leave that to it. Beside a
/// large tile it spends registers freely, though a few fewer would let another block overlap its
/// loads with this one's arithmetic.
int least_resident_blocks(const Grid& grid);

}  // namespace kiln::codegen::cuda
