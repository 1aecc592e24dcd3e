#include "codegen/cuda/schedule/fusion.hpp"

#include <algorithm>
#include <ranges>
#include <unordered_map>

namespace kiln::codegen::cuda {

std::unordered_set<Value> find_fused_tiles(const Grid& grid, const std::vector<int>& use_counts,
                                           const Block& block) {
  // The printer follows an expression by recursion.
  constexpr int deepest = 200;
  struct Uses {
    /// The operation that all of them serve, or null if there are several.
    const Op* root = nullptr;
    int count = 0, depth = 0;
  };
  std::unordered_map<Value, Uses> seen;
  std::unordered_set<Value> fused;
  for (const Op& op : std::views::reverse(block.ops)) {
    Uses own = is_pointwise(op.code) ? seen[op.result()] : Uses();
    // A row or a column that repeats would be worked out again for each element.
    if (own.root != nullptr && own.count == use_counts[op.result()] && own.depth < deepest &&
        grid.storage(op.result()) == Storage::registers && own.root->attributes.layout >= 0 &&
        own.root->code != Opcode::combine && own.root->code != Opcode::shuffle &&
        grid.extent_of(*own.root) == grid.kernel.shape(op.result())) {
      fused.insert(op.result());
    } else {
      own = {.root = &op};
    }
    for (const Value operand : op.operands) {
      Uses& theirs = seen.try_emplace(operand, Uses{own.root}).first->second;
      theirs = {theirs.root == own.root ? own.root : nullptr, theirs.count + 1,
                std::max(theirs.depth, own.depth + 1)};
    }
  }
  return fused;
}

}  // namespace kiln::codegen::cuda
