#pragma once

#include "codegen/cuda/schedule/grid.hpp"

namespace kiln::codegen::cuda {

/// Says why a read or a write of a tile moves an element at a time, if it does. That is a warning
/// if it feeds a dot.
void remark_on_vectors(Grid& grid, const ir::Op& access, bool feeds_dot);

}  // namespace kiln::codegen::cuda
