// A program whose rows are too long for one block's registers runs on a cluster of blocks. It is
// scheduled as one large block, whose warps meet only at barriers and in reductions along a row.
#pragma once

#include <optional>
#include <string>

#include "codegen/cuda/schedule/grid.hpp"

namespace kiln::codegen::cuda {

/// The blocks that the schedule asks for, or else that the grid's tiles call for.
int blocks_wanted(const Grid& grid);

/// What keeps a grid that has been scheduled for several blocks from running on them.
std::optional<std::string> why_not_spread(const Grid& grid);

}  // namespace kiln::codegen::cuda
