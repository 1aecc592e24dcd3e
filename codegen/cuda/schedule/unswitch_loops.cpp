#include <algorithm>
#include <utility>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

/// A copy of the loop that always takes one arm of its branch at `position`.
Block with_arm(Grid& grid, const Op& loop, std::size_t position, std::size_t arm) {
  Op copy = Cloner(grid.kernel).clone(loop);
  Block& body = copy.blocks[0];
  const auto at = body.ops.begin() + static_cast<std::ptrdiff_t>(position);
  const Op branch = std::move(*at);
  const Block& taken = branch.blocks[arm];
  body.ops.insert(body.ops.erase(at), taken.ops.begin(), taken.ops.end());
  Replacements results;
  for (std::size_t i = 0; i < branch.results.size(); ++i)
    results[branch.results[i]] = taken.yields[i];
  replace_uses(body, results);
  Block block{.yields = copy.results};
  block.ops.push_back(std::move(copy));
  return block;
}

}  // namespace

// Such a branch costs even when it is not taken: ptxas keeps registers for it, and moves tiles.
Grid unswitch_loops(Grid grid) {
  rewrite(grid.kernel, grid.program(), [&](Op& op, Builder& builder) {
    if (op.code != Opcode::loop) return false;
    const std::vector<Op>& ops = op.blocks[0].ops;
    const auto is_hot = [&](const Op& inner) { return grid.is_async_dot(inner); };
    if (std::ranges::none_of(ops, is_hot)) return false;
    const std::vector<Value> outer = captures_of(op);
    const auto branch = std::ranges::find_if(ops, [&](const Op& inner) {
      return inner.code == Opcode::branch && std::ranges::count(outer, inner.operands[0]) > 0 &&
             std::ranges::any_of(inner.results,
                                 [&](Value result) { return grid.slots(result) >= 16; });
    });
    if (branch == ops.end()) return false;
    const auto position = static_cast<std::size_t>(branch - ops.begin());
    add_branch(builder, branch->operands[0], with_arm(grid, op, position, 0),
               with_arm(grid, op, position, 1), op.results);
    return true;
  });
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
