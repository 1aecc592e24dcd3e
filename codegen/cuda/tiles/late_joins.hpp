// Running totals of row sums. Each thread of a row keeps a total of its own columns, and the
// threads are joined once, after the loop.
#pragma once

#include <map>

#include "codegen/cuda/tiles/residence.hpp"

namespace kiln::codegen::cuda::tiles {

/// Each `row_sum` that only a loop's `total += row_sum(x)` or `total = fma(total, a, row_sum(x))`
/// uses, where nothing else in the loop uses the total, and it starts at 0. With it goes the total,
/// as the loop gives it.
std::map<ir::Value, ir::Value> find_late_joins(const ir::Kernel& kernel, const ir::Op& grid,
                                               const Residences& residences);

}  // namespace kiln::codegen::cuda::tiles
