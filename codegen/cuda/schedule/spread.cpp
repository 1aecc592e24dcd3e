#include "codegen/cuda/schedule/spread.hpp"

#include <algorithm>
#include <bit>

#include "codegen/cuda/schedule/editing.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {

int blocks_wanted(const Grid& grid) {
  // Two or three such blocks share a processor, so that one loads while another computes.
  constexpr int columns_of_thread = 64;
  if (!grid.features.has_clusters || contains(grid.kernel.body.ops.back(), is_dot)) return 1;
  int columns = 1;
  walk(grid.program(), [&](const Op& op) {
    if (op.code == Opcode::read || op.code == Opcode::write)
      columns = std::max(columns, shape_of_access(grid.kernel, op).columns);
  });
  const int warps = grid.schedule.warps > 0 ? grid.schedule.warps : usual_warps;
  const int needed = ceil_div(columns, 32 * warps * columns_of_thread);
  const int blocks = grid.schedule.blocks > 0 ? grid.schedule.blocks : needed;
  return std::min(static_cast<int>(std::bit_ceil<unsigned>(blocks)), ir::most_blocks);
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
