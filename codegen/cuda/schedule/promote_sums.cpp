#include <algorithm>
#include <span>
#include <utility>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

bool has_short_sums(const Grid& grid, const Op& op) {
  return grid.is_async_dot(op) && grid.dot_of(op).instruction->most_terms > 0;
}

/// Puts the dot in the place of a later `fma` that is its only use. Says whether there was one.
bool take_in_scale(const Grid& grid, const Op& dot, std::span<Op> later) {
  const auto user =
      std::ranges::find_if(later, [&](const Op& op) { return uses(op, dot.result()); });
  if (user == later.end() || user->code != Opcode::fma || user->operands[2] == dot.result() ||
      grid.kernel.shape(user->result()) != grid.kernel.shape(dot.result())) {
    return false;
  }
  const Value scale = user->operands[user->operands[0] == dot.result() ? 1 : 0];
  Op scaled = dot;
  scaled.operands = {dot.operands[0], dot.operands[1], user->operands[2], scale};
  scaled.results = user->results;
  *user = std::move(scaled);
  return true;
}

}  // namespace

Grid promote_sums(Grid grid) {
  if (!contains(grid.kernel.body.ops.back(),
                [&](const Op& op) { return has_short_sums(grid, op); })) {
    return grid;
  }
  const std::vector<const Op*> definitions = definitions_in(grid.kernel, grid.kernel.body);
  const std::vector<int> use_counts = count_uses(grid.kernel, grid.kernel.body);
  for_each_block(grid.program(), [&](Block& block) {
    for (std::size_t i = 0; i < block.ops.size(); ++i) {
      const Op& op = block.ops[i];
      if (!has_short_sums(grid, op) || op.operands.size() > 3) continue;
      const bool is_scaled = is_constant(definitions, op.operands[2], 0) &&
                             use_counts[op.result()] == 1 &&
                             take_in_scale(grid, op, std::span(block.ops).subspan(i + 1));
      Dot& dot = grid.dots[op.attributes.number];
      dot.is_promoted = is_scaled || !is_constant(definitions, op.operands[2], 0) ||
                        dot.depth > dot.instruction->most_terms;
    }
  });
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
