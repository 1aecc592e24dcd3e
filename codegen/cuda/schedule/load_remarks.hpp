#pragma once

#include "codegen/cuda/schedule/grid.hpp"

namespace kiln::codegen::cuda {

/// Says why a read or a write of a tile moves an element at a time, if it does. That is a warning
/// if it feeds a dot.
void remark_on_vectors(Grid& grid, const ir::Op& access, bool feeds_dot);

/// The same for the accesses that could move shifted vectors, once their layouts tell which do.
void remark_on_unshifted_rows(Grid& grid);

}  // namespace kiln::codegen::cuda
