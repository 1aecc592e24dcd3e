#pragma once

#include <unordered_set>

#include "codegen/cuda/schedule/addressing.hpp"

namespace kiln::codegen::cuda {

/// The values of a loop's body that cannot be worked out for a later iteration ahead of time.
std::unordered_set<Value> bound_to_iteration(const Grid& grid, const Addressing& addressing,
                                             const Op& loop);

}  // namespace kiln::codegen::cuda
