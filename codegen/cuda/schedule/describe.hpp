// A scheduled grid, for people.
#pragma once

#include <string>

#include "codegen/cuda/schedule/grid.hpp"

namespace kiln::codegen::cuda {

/// Its layouts and buffers, and then its IR, after any pass.
std::string to_text(const Grid& grid);

/// All but the function's name and its resources.
GridReport report_on(const Grid& grid);

}  // namespace kiln::codegen::cuda
