#include <algorithm>
#include <unordered_set>

#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

class Sweeper {
 public:
  explicit Sweeper(const Kernel& kernel)
      : kernel_(kernel), is_live_(kernel.values.size()), origins_(kernel.values.size()) {
    walk(kernel.body, [&](const Op& op) {
      if (op.code == Opcode::scratch) origins_[kernel.parameters[op.parameter].value] = {&op};
      for (std::size_t i = 0; i < op.results.size(); ++i) {
        origins_[op.results[i]] = {&op, i};
        if (op.code == Opcode::loop) origins_[op.blocks[0].arguments[i + 1]] = {&op, i};
      }
    });
    mark(kernel.body);
    // A loop carries needs backwards, so they follow the values and not the order of the text.
    while (!pending_.empty()) {
      const auto [op, i] = pending_.back();
      pending_.pop_back();
      mark(*op);
      if (op->code == Opcode::loop) keep(op->operands[i + 2]);
      for (const Block& inner : op->blocks) keep(inner.yields[i]);
    }
  }

  void sweep(Block& block) const {
    std::erase_if(block.ops, [&](const Op& op) { return !is_needed(op); });
    for (Op& op : block.ops) {
      for (Block& inner : op.blocks) sweep(inner);
      if (op.block_size > 0) drop_unused_blocks(op);
      if (op.code != Opcode::branch && op.code != Opcode::loop && !op.is_atomic) continue;
      for (auto i = std::ssize(op.results); i-- > 0;) {
        if (!is_carried(op, i)) drop_result(op, i);
      }
    }
  }

 private:
  /// The operation that gives a value, and which of its results or variables that is.
  struct Origin {
    const Op* op = nullptr;
    std::size_t index = 0;
  };

  // Every stage stays, with all its reductions, so that the dtype groups of a list agree on them.
  [[nodiscard]] bool is_needed(const Op& op) const {
    if (op.code == Opcode::scratch) return is_live_[kernel_.parameters[op.parameter].value];
    return is_stage(op) || op.code == Opcode::role || op.code == Opcode::programs ||
           has_effect(op) ||
           std::any_of(op.results.begin(), op.results.end(), [&](Value v) { return is_live_[v]; });
  }

  [[nodiscard]] bool is_carried(const Op& op, std::size_t i) const {
    return is_live_[op.results[i]] ||
           (op.code == Opcode::loop && is_live_[op.blocks[0].arguments[i + 1]]);
  }

  /// Blocks constrain how threads share the elements, so a stage that ignores them loses them.
  void drop_unused_blocks(Op& each) const {
    std::vector<Value>& indices = each.blocks[0].arguments;
    const auto is_collective = [](const Op& op) {
      return is_block_reduction(op.code) || op.code == Opcode::barrier;
    };
    if (is_live_[indices.back()] || contains(each, is_collective)) return;
    indices.pop_back();
    each.block_size = 0;
  }

  void keep(Value value) {
    if (!is_live_[value] && origins_[value].op != nullptr) pending_.push_back(origins_[value]);
    is_live_[value] = true;
  }

  void mark(const Block& block) {
    for (const Op& op : block.ops) {
      if (is_needed(op)) mark(op);
    }
  }

  /// Keeps what `op` needs whichever of its results are used.
  void mark(const Op& op) {
    if (!marked_.insert(&op).second) return;
    const std::size_t own = op.code == Opcode::loop ? 2 : op.operands.size();
    for (const Value operand : std::span(op.operands).first(own)) keep(operand);
    if (op.is_while) keep(LoopView{op}.condition());
    if (op.code == Opcode::load || op.code == Opcode::store)
      keep(kernel_.parameters[op.parameter].value);
    if (is_stage(op)) std::ranges::for_each(op.results, [&](Value result) { keep(result); });
    for (const Block& inner : op.blocks) mark(inner);
  }

  const Kernel& kernel_;
  std::vector<bool> is_live_;
  std::vector<Origin> origins_, pending_;
  std::unordered_set<const Op*> marked_;
};

}  // namespace

Kernel remove_dead_code(Kernel kernel) {
  Sweeper(kernel).sweep(kernel.body);
  return kernel;
}

}  // namespace kiln::ir
