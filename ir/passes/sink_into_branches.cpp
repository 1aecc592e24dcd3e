#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

bool may_sink(const Kernel& kernel, const Op& op) {
  if (op.results.size() != 1 || !kernel.shape(op.result()).is_tile()) return false;
  // Warps may take different arms, so nothing moves that they must do together.
  if (op.code == Opcode::combine) return op.attributes.buffer < 0;
  if (op.code != Opcode::read) return is_arithmetic(op.code) || op.code == Opcode::columns_below;
  const Parameter& tensor = kernel.parameters[op.parameter];
  return tensor.kind == Parameter::Kind::tensor && !tensor.is_written;
}

void sink(const Kernel& kernel, Block& block, bool joins_dots) {
  // The arm that has all of a value's uses so far, or null once it has any other.
  std::unordered_map<Value, Block*> arm_of;
  const auto use = [&](Value value, Block* arm) {
    const auto [known, is_new] = arm_of.try_emplace(value, arm);
    if (known->second != arm) known->second = nullptr;
  };
  for (const Value yielded : block.yields) use(yielded, nullptr);
  std::vector<Op> old = std::exchange(block.ops, {});
  std::vector<Op*> kept;
  for (Op& op : std::views::reverse(old)) {
    Block* home = may_sink(kernel, op) ? arm_of[op.result()] : nullptr;
    for (const Value operand : op.operands) use(operand, home);
    // What a dot reads is fetched ahead, which a branch would prevent.
    const bool takes_tiles =
        op.code == Opcode::branch &&
        (joins_dots || !contains(op, [](const Op& inner) { return inner.code == Opcode::dot; }));
    for (Block& inner : op.blocks) {
      const auto use_inside = [&](Value value) { use(value, takes_tiles ? &inner : nullptr); };
      for (const Op& user : inner.ops) for_each_use(user, use_inside);
      std::for_each(inner.yields.begin(), inner.yields.end(), use_inside);
    }
    if (home == nullptr) {
      kept.push_back(&op);
    } else {
      home->ops.insert(home->ops.begin(), std::move(op));
    }
  }
  for (Op* op : std::views::reverse(kept)) {
    for (Block& inner : op->blocks) sink(kernel, inner, joins_dots);
    block.ops.push_back(std::move(*op));
  }
}

}  // namespace

Kernel sink_into_branches(Kernel kernel, bool joins_dots) {
  sink(kernel, kernel.body, joins_dots);
  return kernel;
}

}  // namespace kiln::ir
