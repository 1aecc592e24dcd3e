#include "codegen/cuda/schedule/spread.hpp"

#include <algorithm>
#include <bit>

#include "codegen/cuda/schedule/editing.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {

ir::Schedule spread_schedule(const Grid& grid) {
  // Several such blocks share a processor, so that one loads while another computes.
  constexpr int columns_of_warp = 32 * 64;
  ir::Schedule schedule = grid.schedule;
  if (!grid.features.has_clusters || contains(grid.kernel.body.ops.back(), is_dot)) {
    schedule.blocks = 1;
    return schedule;
  }
  int columns = 1;
  walk(grid.program(), [&](const Op& op) {
    if (op.code == Opcode::read || op.code == Opcode::write)
      columns = std::max(columns, shape_of_access(grid.kernel, op).columns);
  });
  const int all_warps = ceil_div(columns, columns_of_warp);
  if (schedule.blocks == 0) {
    // A block waits for the slowest of its cluster, and small ones leave less idle meanwhile.
    const int few = usual_warps / 2;
    if (schedule.warps == 0 && usual_warps < all_warps && all_warps <= few * ir::most_blocks)
      schedule.warps = few;
    schedule.blocks = ceil_div(all_warps, schedule.warps > 0 ? schedule.warps : usual_warps);
  }
  schedule.blocks =
      std::min(static_cast<int>(std::bit_ceil<unsigned>(schedule.blocks)), ir::most_blocks);
  return schedule;
}

std::optional<std::string> why_not_spread(const Grid& grid) {
  for (const Buffer& buffer : grid.buffers) {
    if (buffer.depth > 0 && buffer.fill != Buffer::Fill::words)
      return "a tile passes through shared memory";
  }
  const auto joins_some_warps = [&](const Op& op) {
    if (op.code != Opcode::combine || op.attributes.buffer < 0) return false;
    const Layout::Group group = grid.layouts[op.attributes.layout].group_for(op.combiners[0]);
    return group.high_lane / group.low_lane * group.warps != 32 * grid.warps();
  };
  if (contains(grid.kernel.body.ops.back(), joins_some_warps))
    return "a reduction joins some of its warps, and not all";
  return std::nullopt;
}

}  // namespace kiln::codegen::cuda
