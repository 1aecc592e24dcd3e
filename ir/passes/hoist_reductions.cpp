#include <algorithm>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "ir/builder.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

bool may_move(const Kernel& kernel, const Op& op) {
  if (op.code == Opcode::load) return !kernel.parameters[op.parameter].is_written;
  return is_arithmetic(op.code) || (info(op.code).nature == Nature::tile && op.code != Opcode::dot);
}

void hoist_from(Kernel& kernel, Block& body, Builder& before) {
  std::unordered_set<Value> varying(body.arguments.begin(), body.arguments.end());
  for (const Op& op : body.ops) {
    const auto varies = [&](Value value) { return varying.contains(value); };
    if (!may_move(kernel, op) || std::ranges::any_of(op.operands, varies))
      varying.insert(op.results.begin(), op.results.end());
  }
  std::unordered_set<Value> moved;
  for (const Op& op : std::views::reverse(body.ops)) {
    if (is_reduction(op.code) && !varying.contains(op.result())) moved.insert(op.result());
    if (!op.results.empty() && moved.contains(op.result()))
      moved.insert(op.operands.begin(), op.operands.end());
  }
  for (Op& op : std::exchange(body.ops, {})) {
    if (!op.results.empty() && moved.contains(op.result())) {
      before.add(op.code) = std::move(op);
    } else {
      body.ops.push_back(std::move(op));
    }
  }
}

}  // namespace

Kernel hoist_reductions(Kernel kernel) {
  rewrite(kernel, kernel.body, [&](Op& op, Builder& before) {
    if (op.code == Opcode::loop) hoist_from(kernel, op.blocks[0], before);
    return false;
  });
  return kernel;
}

}  // namespace kiln::ir
