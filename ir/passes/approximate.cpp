#include "ir/passes/passes.hpp"
#include "ir/passes/precision.hpp"

namespace kiln::ir {

Kernel choose_approximations(Kernel kernel, bool has_fast_divide) {
  const std::vector<bool> is_rough = computed_from_dots(kernel, halves | quarters);
  const std::vector<bool> is_rounded = rounded_to_halves(kernel);
  const std::vector<bool> is_floored = rounded_to_integers(kernel);
  for (Op& stage : kernel.body.ops) {
    if (stage.code != Opcode::grid) continue;
    walk(stage.blocks[0], [&](Op& op) {
      if (op.code != Opcode::approximable && op.code != Opcode::divide) return;
      const Value result = op.result();
      const bool may_be_rough =
          kernel.dtype(result) == DType::f32 && (is_rough[result] || is_rounded[result]);
      if (op.code == Opcode::approximable) {
        op.code = Opcode::cast;
        op.operands = {op.operands[may_be_rough ? 1 : 0]};
      } else if (may_be_rough && has_fast_divide && !is_floored[result] &&
                 kernel.shape(result).columns > 1) {
        op.code = Opcode::fast_divide;
      }
    });
  }
  return kernel;
}

}  // namespace kiln::ir
