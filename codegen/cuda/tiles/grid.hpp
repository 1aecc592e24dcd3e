// A grid stage on a GPU: the parts of its function, and what its launch needs.
#pragma once

#include "codegen/cuda/statements.hpp"
#include "codegen/cuda/tiles/grid_plan.hpp"
#include "codegen/plan.hpp"

namespace kiln::codegen::cuda::tiles {

/// Adds to the record what the tensor maps and the counter need.
void describe_launch(const GridPlan& grid, Plan& plan, Launch& launch);

/// What must stand before the function.
void declare_helpers(const GridPlan& grid, detail::CodeWriter& out);
/// The fields before, and after, the words of the function's parameter.
void declare_tensor_maps(const GridPlan& grid, detail::CodeWriter& out);
void declare_counter(const GridPlan& grid, detail::CodeWriter& out);

void emit_grid(const GridPlan& grid, Statements& statements, detail::CodeWriter& out);

}  // namespace kiln::codegen::cuda::tiles
