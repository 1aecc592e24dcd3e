// A program as header-free CUDA C++, with one __global__ function for each stage.
//
// A function takes one struct by value: the launch's maps and its Checking, if it has them, its
// shared words, and then its member words. For a list, each map is an array of `capacity`, and the
// shared words are followed by the number of members as a u32, that of their programs if the launch
// is persistent, `capacity` u32 that give each member's first block or program, and `capacity` sets
// of member words.
#pragma once

#include <string>
#include <vector>

#include "codegen/plan.hpp"
#include "codegen/report.hpp"
#include "ir/program.hpp"

namespace kiln::codegen::cuda {

/// The most that a launch's parameters may take, from CUDA 12.1 on.
inline constexpr std::size_t max_parameter_bytes = 32760;
inline constexpr std::size_t tensor_map_bytes = 128;

/// Fills in the geometry of the plan's launches, and adds a report for each grid.
std::string emit(const ir::Program& program, Plan& plan, std::vector<GridReport>& reports);

/// The IR of each grid, once it has been scheduled.
std::string scheduled_text(const ir::Program& program);

}  // namespace kiln::codegen::cuda
