#include "codegen/cuda/schedule/iterations.hpp"

#include <algorithm>

namespace kiln::codegen::cuda {

std::unordered_set<Value> bound_to_iteration(const Grid& grid, const Addressing& addressing,
                                             const Op& loop) {
  const auto needs_its_turn = [&](const Op& op) {
    if (op.code == Opcode::read && op.parameter >= 0 && addressing.is_written(op.parameter))
      return true;
    // Even on one element, these go through shared memory.
    if (op.code == Opcode::gather || op.code == Opcode::dot) return true;
    const bool works_on_tiles = grid.kernel.shape_of_all(op.operands).is_tile() ||
                                grid.kernel.shape_of_all(op.results).is_tile();
    return works_on_tiles && (op.results.empty() || !grid.kernel.shape(op.result()).is_tile() ||
                              !addressing.is_addressable(op.result()));
  };
  const Block& body = loop.blocks[0];
  std::unordered_set<Value> bound(body.arguments.begin() + 1, body.arguments.end());
  for (const Op& op : body.ops) {
    const auto is_bound = [&](Value value) { return bound.contains(value); };
    if (has_effect(op) || contains(op, needs_its_turn) ||
        std::ranges::any_of(captures_of(op), is_bound)) {
      bound.insert(op.results.begin(), op.results.end());
    }
  }
  return bound;
}

}  // namespace kiln::codegen::cuda
