// A loop's variable that each iteration only scales and adds to.
#pragma once

#include <optional>
#include <vector>

#include "codegen/cuda/schedule/editing.hpp"

namespace kiln::codegen::cuda {

/// One `add`, `multiply`, `fma` or `dot` on the variable's way through an iteration.
struct AccumulationStep {
  Op* op = nullptr;
  /// What it multiplies the variable by, and what it adds. Either may be no_value.
  Value factor = no_value, term = no_value;
  /// The innermost loop around it, and the variable's position there.
  Op* loop = nullptr;
  std::size_t variable = 0;
};

/// The steps, in inner loops and branches too, if nothing else in the loop uses the variable.
std::optional<std::vector<AccumulationStep>> trace_accumulation(Op& loop, std::size_t variable);

/// Whether the loop's dots can all stay pending from one iteration into the next: they are
/// asynchronous, do nothing but add to its variables, and read factors that outlast an iteration.
bool only_accumulates(const Grid& grid, Op& loop);

}  // namespace kiln::codegen::cuda
