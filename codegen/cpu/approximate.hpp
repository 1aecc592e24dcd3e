// fast_exp2, fast_log2 and fast_tanh, to within two units in the last place.
#pragma once

#include "codegen/cpu/function.hpp"
#include "ir/opcode.hpp"

namespace kiln::codegen::cpu {

/// As on a GPU, fast_exp2 gives 0 in place of a subnormal.
Operand approximate(Function& f, ir::Opcode code, const Operand& x);

}  // namespace kiln::codegen::cpu
