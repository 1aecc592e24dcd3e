// From a grid stage to all that a GPU does for it, as IR.
#pragma once

#include <functional>
#include <string_view>

#include "codegen/cuda/schedule/grid.hpp"
#include "ir/program.hpp"

namespace kiln::codegen::cuda {

/// Sees the grid after each pass, by the pass's name.
using PassObserver = std::function<void(std::string_view pass, const Grid& grid)>;

/// The result borrows the program. Throws CompileError, at the source line, for a grid that the
/// target cannot hold.
Grid schedule(const ir::Program& program, const ir::Stage& stage, const PassObserver& observe = {});

}  // namespace kiln::codegen::cuda
