#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

/// The results of the loop's own arithmetic that are the same in every iteration.
std::set<Value> unchanging_in(const Op& loop) {
  const std::vector<Value> outer = captures_of(loop);
  std::set<Value> found;
  const auto is_fixed = [&](Value value) {
    return found.contains(value) || std::ranges::count(outer, value) > 0;
  };
  for (const Op& op : loop.blocks[0].ops) {
    const bool is_pure = is_pointwise(op.code) || op.code == Opcode::constant;
    if (is_pure && std::ranges::all_of(op.operands, is_fixed)) found.insert(op.result());
  }
  return found;
}

/// Adds to `before` what the loop's unchanging factors are worked out by.
void hoist_from(const Grid& grid, Op& loop, std::vector<Op>& before) {
  const std::set<Value> unchanging = unchanging_in(loop);
  std::vector<Op>& body = loop.blocks[0].ops;
  std::set<Value> moved;
  const auto is_moved = [&](const Op& op) {
    return op.results.size() == 1 && moved.contains(op.result());
  };
  const auto move = [&](Value value) {
    if (unchanging.contains(value)) moved.insert(value);
  };
  walk(loop.blocks[0], [&](const Op& op) {
    for (std::size_t side = 0; op.code == Opcode::dot && side < 2; ++side) {
      if (grid.is_in_registers(op.operands[side])) move(op.operands[side]);
    }
  });
  for (const Op& op : std::views::reverse(body)) {
    if (is_moved(op)) std::ranges::for_each(op.operands, move);
  }
  for (Op& op : std::exchange(body, {})) (is_moved(op) ? before : body).push_back(std::move(op));
}

void hoist_in(const Grid& grid, Block& block) {
  for (Op& op : std::exchange(block.ops, {})) {
    for (Block& inner : op.blocks) hoist_in(grid, inner);
    if (op.code == Opcode::loop) hoist_from(grid, op, block.ops);
    block.ops.push_back(std::move(op));
  }
}

}  // namespace

Grid hoist_factors(Grid grid) {
  if (grid.budget.stages_all_loads) hoist_in(grid, grid.program());
  return grid;
}

}  // namespace kiln::codegen::cuda
