#include "ir/builder.hpp"
#include "ir/dependence.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {

Kernel remove_debugging(Kernel kernel) {
  const Dependences dependences(kernel);
  rewrite(kernel, kernel.body, [&](const Op& op, Builder& /*builder*/) {
    return op.code == Opcode::print || op.code == Opcode::assertion ||
           (op.code == Opcode::require && dependences.of_all(op.operands).on(Dependence::memory));
  });
  return kernel;
}

}  // namespace kiln::ir
