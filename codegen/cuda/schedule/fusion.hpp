#pragma once

#include <unordered_set>
#include <vector>

#include "codegen/cuda/schedule/editing.hpp"

namespace kiln::codegen::cuda {

/// The block's tiles that need no array, since they all serve one later operation of the block,
/// which can work out each element as it goes. `use_counts` comes from ir::count_uses.
std::unordered_set<Value> find_fused_tiles(const Grid& grid, const std::vector<int>& use_counts,
                                           const Block& block);

}  // namespace kiln::codegen::cuda
