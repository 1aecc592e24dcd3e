#include "ir/builder.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {

Kernel remove_debugging(Kernel kernel) {
  rewrite(kernel, kernel.body, [&](const Op& op, Builder& /*builder*/) {
    return op.code == Opcode::print || op.code == Opcode::assertion;
  });
  return kernel;
}

}  // namespace kiln::ir
