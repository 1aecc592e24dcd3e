#include <utility>

#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

void guard(Kernel& kernel, Op& op) {
  const LoopView loop{op};
  Block& body = loop.body();
  Op branch{.code = Opcode::branch, .operands = {loop.condition()}, .location = op.location};
  branch.blocks.push_back({.ops = std::exchange(body.ops, {}), .yields = body.yields});
  branch.blocks.push_back({.yields = {body.arguments.begin() + 1, body.arguments.end()}});
  for (const Value result : op.results) branch.results.push_back(kernel.new_value_like(result));
  body.yields = branch.results;
  body.ops.push_back(std::move(branch));
}

}  // namespace

Kernel guard_while_loops(Kernel kernel) {
  for (Op& stage : kernel.body.ops) {
    if (stage.code != Opcode::grid) continue;
    walk(stage.blocks[0], [&](Op& op) {
      if (op.is_while) guard(kernel, op);
    });
  }
  return kernel;
}

}  // namespace kiln::ir
