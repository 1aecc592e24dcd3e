#include <ranges>
#include <unordered_map>
#include <utility>

#include "codegen/cuda/schedule/fusion.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

class UserSinker {
 public:
  UserSinker(const Grid& grid, const std::vector<int>& use_counts, Block& block)
      : grid_(grid), uses_(use_counts), block_(block) {}

  void run() {
    std::unordered_set<Value> fused = find_fused_tiles(grid_, uses_, block_);
    fused.merge(chained_sums());
    std::vector<Op> old = std::exchange(block_.ops, {});
    std::vector<Value> rows;
    for (Op& op : old) {
      if (op.code == Opcode::dot) {
        // A row takes few registers, and would come slowly beside a dot.
        for (const Value row : std::exchange(rows, {})) place_held(row);
      }
      const bool is_load = op.code == Opcode::load_shared;
      if (is_load && grid_.kernel.shape(op.result()).rows == 1) rows.push_back(op.result());
      if (is_load || (!op.results.empty() && fused.contains(op.result()))) {
        held_[op.result()] = &op;
      } else {
        place(op);
      }
    }
    for (const Value yielded : block_.yields) place_held(yielded);
  }

 private:
  /// The results of asynchronous dots that are only added to by the next dot, with no loop or
  /// branch in between.
  [[nodiscard]] std::unordered_set<Value> chained_sums() const {
    std::unordered_set<Value> sums;
    Value last = no_value;
    for (const Op& op : block_.ops) {
      if (!op.blocks.empty()) last = no_value;
      if (op.code != Opcode::dot) continue;
      if (op.operands[2] == last && uses_[last] == 1) sums.insert(last);
      last = grid_.can_overlap(op) ? op.result() : no_value;
    }
    return sums;
  }

  /// With a stack of its own, since a chain may be very long.
  void place_held(Value value) {
    for (std::vector<std::pair<Value, bool>> stack{{value, false}}; !stack.empty();) {
      const auto [next, is_ready] = stack.back();
      stack.pop_back();
      const auto found = held_.find(next);
      if (found == held_.end()) continue;
      if (is_ready) {
        block_.ops.push_back(std::move(*found->second));
        held_.erase(found);
        continue;
      }
      stack.emplace_back(next, true);
      for (const Value operand : std::views::reverse(found->second->operands))
        stack.emplace_back(operand, false);
    }
  }

  void place(Op& op) {
    for_each_use(op, [&](Value value) { place_held(value); });
    block_.ops.push_back(std::move(op));
  }

  const Grid& grid_;
  const std::vector<int>& uses_;
  Block& block_;
  std::unordered_map<Value, Op*> held_;
};

}  // namespace

Grid sink_to_users(Grid grid) {
  const std::vector<int> use_counts = count_uses(grid.kernel, grid.kernel.body);
  for_each_block(grid.program(), [&](Block& block) { UserSinker(grid, use_counts, block).run(); });
  return grid;
}

}  // namespace kiln::codegen::cuda
