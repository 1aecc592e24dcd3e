// A `grid` on the CPU: a task takes a run of programs, and keeps their tiles in %local.
#pragma once

#include <cstdint>

#include "codegen/cpu/statements.hpp"
#include "codegen/target.hpp"

namespace kiln::codegen::cpu {

/// Works on the programs from %first up to %end. Returns how many bytes of %local that takes.
/// `scalars` has no lanes.
std::int64_t emit_grid(const ir::Kernel& kernel, const ir::Op& grid, const Target& target,
                       Statements& scalars, Function& function);

}  // namespace kiln::codegen::cpu
