#include "ir/passes/index_analysis.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {

Kernel guard_masks(Kernel kernel) {
  const IndexAnalysis analysis(kernel);
  rewrite(kernel, kernel.body, [&](const Op& op, Builder& builder) {
    // An integer may be an index, which must stay a formula that any thread can work out.
    if (op.code != Opcode::select || !is_float(kernel.dtype(op.result()))) return false;
    const Shape shape = kernel.shape(op.result());
    if (!kernel.shape(op.operands[0]).is_tile() || kernel.shape(op.operands[1]) != shape)
      return false;
    const std::optional<Value> holds = analysis.holds_throughout(op.operands[0], builder);
    if (!holds) return false;
    std::vector<Block> arms(2);
    arms[0].yields = {op.operands[1]};
    arms[1].yields = {Builder(kernel, arms[1].ops, op.location).apply(Opcode::select, op.operands)};
    Op& branch = builder.add(Opcode::branch, {*holds});
    branch.blocks = std::move(arms);
    branch.results = op.results;
    return true;
  });
  return kernel;
}

}  // namespace kiln::ir
