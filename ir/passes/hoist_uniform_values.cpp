#include <algorithm>
#include <utility>

#include "ir/builder.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

class Hoister {
 public:
  explicit Hoister(Kernel& kernel) : kernel_(kernel), is_outside_(kernel.values.size()) {
    for (const Input& input : kernel.inputs) is_outside_[input.value] = true;
  }

  void run() {
    std::vector<Op> old = std::exchange(kernel_.body.ops, {});
    for (Op& op : old) {
      if (is_stage(op)) hoist_from(op.blocks[0]);
      place_outside(std::move(op));
    }
  }

 private:
  void place_outside(Op op) {
    for (const Value result : op.results) is_outside_[result] = true;
    kernel_.body.ops.push_back(std::move(op));
  }

  [[nodiscard]] bool is_outside(Value value) const {
    return value != no_value && is_outside_[value];
  }

  // Nothing traps, so arithmetic may run where its condition would have skipped it. A loop may
  // not, since the condition can be what keeps it short. It takes its conditions along, if it can.
  [[nodiscard]] bool can_hoist(const Op& op) const {
    // A `while` might not end in a call whose stage is empty.
    if (!is_pure(op) || contains(op, [](const Op& any) { return any.is_while; })) return false;
    std::vector<Value> needs = op.blocks.empty() ? op.operands : captures_of(op);
    if (!guards_.empty() && contains(op, [](const Op& any) { return any.code == Opcode::loop; })) {
      if (op.code != Opcode::loop) return false;
      for (const Guard& guard : guards_) needs.push_back(guard.condition);
    }
    return std::all_of(needs.begin(), needs.end(), [&](Value value) { return is_outside(value); });
  }

  /// Makes the loop end where it begins, unless all of its guards hold.
  void apply_guards(Op& loop) {
    Builder builder(kernel_, kernel_.body.ops, loop.location);
    const Value first = loop.operands[0];
    Value& end = loop.operands[1];
    for (const auto [condition, holds] : guards_)
      end = builder.apply(Opcode::select, {condition, holds ? end : first, holds ? first : end});
    is_outside_.resize(kernel_.values.size(), true);
  }

  void hoist_from(Block& block) {
    std::vector<Op> old = std::exchange(block.ops, {});
    for (Op& op : old) {
      if (can_hoist(op)) {
        if (op.code == Opcode::loop) apply_guards(op);
        place_outside(std::move(op));
        continue;
      }
      for (Block& inner : op.blocks) {
        guards_.push_back(
            {op.code == Opcode::branch ? op.operands[0] : no_value, &inner == &op.blocks.front()});
        hoist_from(inner);
        guards_.pop_back();
      }
      block.ops.push_back(std::move(op));
    }
  }

  /// A branch around the current block. A loop around it has no condition to name.
  struct Guard {
    Value condition;
    bool holds;
  };

  std::vector<Guard> guards_;
  Kernel& kernel_;
  std::vector<bool> is_outside_;
};

}  // namespace

Kernel hoist_uniform_values(Kernel kernel) {
  Hoister(kernel).run();
  return kernel;
}

}  // namespace kiln::ir
