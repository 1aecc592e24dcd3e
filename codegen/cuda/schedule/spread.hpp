// A program whose rows are too long for one block's registers runs on a cluster of blocks. It is
// scheduled as one large block, whose warps meet only at barriers and in reductions along a row.
#pragma once

#include <optional>
#include <string>

#include "codegen/cuda/schedule/grid.hpp"

namespace kiln::codegen::cuda {

/// The grid's own, with the blocks and warps that its tiles call for where it names none.
ir::Schedule spread_schedule(const Grid& grid);

/// What keeps a grid that has been scheduled for several blocks from running on them.
std::optional<std::string> why_not_spread(const Grid& grid);

}  // namespace kiln::codegen::cuda
