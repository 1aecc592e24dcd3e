// A scheduled grid as CUDA C++: the parts of its function, and what its launch needs.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/cuda/schedule/grid.hpp"
#include "codegen/cuda/statements.hpp"
#include "codegen/plan.hpp"

namespace kiln::codegen::cuda {

/// Adds to the record what the tensor maps and the counter need. `stage` is the grid's own, or one
/// that repeats it.
void describe_launch(const Grid& grid, const ir::Stage& stage, Plan& plan, Launch& launch);

/// The files of device/ that it needs.
std::vector<std::string_view> headers_of(const Grid& grid);
/// What must stand before the function, unless an earlier grid has `declared` it.
void declare_helpers(const Grid& grid, std::set<std::string>& declared, detail::CodeWriter& out);
/// The fields before, and after, the words of the function's parameter.
void declare_tensor_maps(const Launch& launch, detail::CodeWriter& out);
void declare_counter(const Grid& grid, detail::CodeWriter& out);

void print_grid(const Grid& grid, Statements& statements, detail::CodeWriter& out);

}  // namespace kiln::codegen::cuda
