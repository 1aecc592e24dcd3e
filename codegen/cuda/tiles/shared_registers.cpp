// ptxas 13.0 gives two dots the same registers for left operands of one shape, even when one of
// them was filled before the loop and is needed in the next round. It does so unless the loop
// writes that one again, so the loop must seem to.
#include <algorithm>
#include <set>

#include "codegen/cuda/tiles/hopper.hpp"
#include "codegen/cuda/tiles/overlap.hpp"

namespace kiln::codegen::cuda::tiles {
namespace {

/// Whether the dot's left operand comes from an earlier dot of `block`, so that it cannot be
/// hoisted.
bool follows_a_dot(const ir::Block& block, const ir::Op& dot) {
  std::set<ir::Value> fresh;
  for (const ir::Op& op : block.ops) {
    const auto is_fresh = [&](ir::Value value) { return fresh.contains(value); };
    if (op.code == ir::Opcode::dot || std::ranges::any_of(captures_of(op), is_fresh))
      fresh.insert(op.results.begin(), op.results.end());
  }
  return fresh.contains(dot.operands[0]);
}

}  // namespace

bool may_lose_left_operand(const GridPlan& plan, const ir::Op& dot) {
  if (!plan.has_left_in_registers(dot)) return false;
  const ir::Op* in_flight_beside = nullptr;
  bool is_fresh = false;
  const auto look_into = [&](const ir::Op& owner) {
    for (const ir::Block& block : owner.blocks) {
      if (std::ranges::none_of(block.ops, [&](const ir::Op& op) { return &op == &dot; })) continue;
      is_fresh = follows_a_dot(block, dot);
      const std::optional<Overlap> overlap = find_overlap(plan, owner);
      if (overlap && overlap->first == &dot) in_flight_beside = overlap->last;
    }
  };
  look_into(plan.grid);
  walk(plan.grid.blocks[0], look_into);
  return !is_fresh && contains(plan.grid, [&](const ir::Op& other) {
    return other.code == ir::Opcode::dot && &other != &dot && &other != in_flight_beside &&
           plan.has_left_in_registers(other) &&
           plan.kernel.shape(other.operands[0]) == plan.kernel.shape(dot.operands[0]);
  });
}

}  // namespace kiln::codegen::cuda::tiles
