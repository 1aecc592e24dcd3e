#include "codegen/cuda/tiles/layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <vector>

#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda::tiles {
namespace {

using ir::Op;
using ir::Opcode;

constexpr int usual_warps = 8;

Layout accumulator_layout(const ir::Kernel& kernel, const Op& grid,
                          const std::vector<const Op*>& dots) {
  int bands = 0;
  for (const Op* dot : dots)
    bands = std::gcd(bands, ceil_div(kernel.shape(dot->result()).rows, 16));
  int warps = grid.schedule.warps;
  if (warps == 0) warps = bands <= 12 ? bands : std::gcd(bands, usual_warps);
  for (const Op* dot : dots) {
    if (!ir::is_half(kernel.dtype(dot->operands[0]))) continue;
    const auto [rows, columns] = kernel.shape(dot->result());
    const int depth = kernel.shape(dot->operands[0]).columns;
    const std::string heading =
        fmt::format("this 'dot' is {} x {} by {} x {}", rows, depth, depth, columns);
    if (rows % 16 != 0 || columns % 16 != 0 || depth % 16 != 0) {
      ir::fail(dot->location, heading + ", but tensor cores need multiples of 16",
               "round the tiles up: what lies outside a tensor is read as 0");
    }
    if (rows % (16 * warps) != 0) {
      ir::fail(dot->location, fmt::format("{}, which {} warps cannot share", heading, warps),
               "each warp takes bands of 16 rows; change the tile, or 'warps' in the schedule");
    }
  }
  return {32 * warps, 4, 2, true};
}

Layout coalesced_layout(const ir::Kernel& kernel, const Op& grid) {
  ir::Shape largest;
  int run = 4;
  walk(grid.blocks[0], [&](const Op& op) {
    if (op.code != Opcode::read && op.code != Opcode::write) return;
    largest = largest | shape_of_access(kernel, op);
    run = std::max(run, op.run);
  });
  const auto power_of_two = [](int size) {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(size)));
  };
  run = std::min(run, power_of_two(largest.columns));
  const int across = power_of_two(ceil_div(largest.columns, run));
  int threads = 32 * grid.schedule.warps;
  if (threads == 0) threads = std::clamp(across * power_of_two(largest.rows), 32, 32 * usual_warps);
  return {threads, std::gcd(across, threads), run, false};
}

}  // namespace

Layout choose_layout(const ir::Kernel& kernel, const Op& grid) {
  std::vector<const Op*> dots;
  walk(grid.blocks[0], [&](const Op& op) {
    if (op.code == Opcode::dot) dots.push_back(&op);
  });
  return dots.empty() ? coalesced_layout(kernel, grid) : accumulator_layout(kernel, grid, dots);
}

}  // namespace kiln::codegen::cuda::tiles
