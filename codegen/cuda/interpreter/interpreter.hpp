// Runs a program as a GPU would, with no GPU: each warp of a scheduled grid is an agent that holds
// only its own part of each tile. Beside giving the values, it checks that the schedule orders
// every pair of conflicting accesses, so a missing wait shows in any interleaving.
#pragma once

#include <cstdint>
#include <span>

#include "codegen/cuda/schedule/grid.hpp"
#include "ir/interpreter/interpreter.hpp"
#include "ir/program.hpp"

namespace kiln::codegen::cuda {

struct SimulatedGpu {
  /// Each runs one block of a persistent grid.
  int processors = 2;
  /// What `target_processors()` gives, if not that.
  int claimed_processors = 0;
  /// Chooses how warps are interleaved.
  std::uint64_t seed = 0;
};

/// `grids` has the schedule of each grid stage, in order. The call has no lists, and its [*n]
/// tensors are dense. Throws ArgumentError for a failed `require`, and Error, at the source line,
/// for a race, a missing proxy fence, a deadlock, work left unfinished, or a bad access.
void interpret(const ir::Program& program, std::span<const Grid> grids, const ir::BoundMember& call,
               const SimulatedGpu& gpu = {});

}  // namespace kiln::codegen::cuda
