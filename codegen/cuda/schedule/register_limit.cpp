#include "codegen/cuda/schedule/register_limit.hpp"

#include <algorithm>
#include <ranges>
#include <set>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/fusion.hpp"

namespace kiln::codegen::cuda {
namespace {

/// The most registers that tiles take between two operations of the block. `live` outlive it.
int peak_registers(const Grid& grid, const std::vector<int>& use_counts, const Block& block,
                   std::set<Value> live) {
  const std::unordered_set<Value> fused = find_fused_tiles(grid, use_counts, block);
  live.insert(block.yields.begin(), block.yields.end());
  int peak = 0;
  for (const Op& op : std::views::reverse(block.ops)) {
    int bytes = 0;
    for (const Value value : live) {
      if (!fused.contains(value))
        bytes += grid.slots(value) * static_cast<int>(size_of(grid.kernel.dtype(value)));
    }
    peak = std::max(peak, bytes / 4);
    const std::vector<Value> used = captures_of(op);
    for (const Value result : op.results) live.erase(result);
    if (op.code == Opcode::loop) live.insert(used.begin(), used.end());
    for (const Block& inner : op.blocks)
      peak = std::max(peak, peak_registers(grid, use_counts, inner, live));
    live.insert(used.begin(), used.end());
  }
  return peak;
}

}  // namespace

int least_resident_blocks(const Grid& grid) {
  constexpr int large_tile = 64, for_the_rest = 16, unit = 8;
  if (!grid.dots.empty() || grid.occupancy() > 1) return grid.occupancy();
  const int tiles =
      peak_registers(grid, count_uses(grid.kernel, grid.kernel.body), grid.program(), {});
  const int needed = round_up(tiles + for_the_rest, unit);
  const int for_all = grid.features.registers_per_processor / grid.threads();
  const int blocks = for_all / needed;
  // A looser limit would invite ptxas to use all that it allows.
  const bool is_tight = blocks > 1 && for_all / blocks < needed + unit;
  return tiles >= large_tile && is_tight ? blocks : 0;
}

}  // namespace kiln::codegen::cuda
