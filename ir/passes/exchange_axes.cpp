#include <utility>

#include "ir/passes/passes.hpp"

namespace kiln::ir {

Kernel exchange_axes(Kernel kernel, const Specialization& specialization) {
  for (std::size_t i = 0; i < specialization.arguments.size(); ++i) {
    if (!specialization.arguments[i].is_transposed) continue;
    Parameter& tensor = kernel.parameters[i];
    tensor.has_exchanged_axes = true;
    std::swap(tensor.axes[tensor.rank() - 2], tensor.axes.back());
  }
  walk(kernel.body, [&](Op& op) {
    if (op.code != Opcode::load && op.code != Opcode::store) return;
    const Parameter& tensor = kernel.parameters[op.parameter];
    if (tensor.has_exchanged_axes)
      std::swap(op.operands[tensor.rank() - 2], op.operands[tensor.rank() - 1]);
  });
  return kernel;
}

}  // namespace kiln::ir
