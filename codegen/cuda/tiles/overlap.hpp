// Loops whose last dot can stay in flight from one round into the next.
#pragma once

#include <optional>

#include "codegen/cuda/tiles/grid_plan.hpp"

namespace kiln::codegen::cuda::tiles {

struct Overlap {
  /// It adds to a variable of the loop, which nothing else in the loop uses.
  const ir::Op* last = nullptr;
  /// That variable, as the loop's body has it.
  ir::Value sum = ir::no_value;
  /// If the loop has an earlier dot, `last` is issued a round late, right behind this one, and runs
  /// while the threads work on this one's result. Otherwise each round's dot queues behind the
  /// last.
  const ir::Op* first = nullptr;
};

std::optional<Overlap> find_overlap(const GridPlan& plan, const ir::Op& loop);

}  // namespace kiln::codegen::cuda::tiles
