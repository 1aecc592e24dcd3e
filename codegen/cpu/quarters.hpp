// Casts between f32 and the 8-bit floats, for which x86 has no instruction.
#pragma once

#include "codegen/cpu/function.hpp"

namespace kiln::codegen::cpu {

Operand widen_quarter(Function& f, const Operand& x);
Operand nearest_quarter(Function& f, const Operand& x, DType to);

}  // namespace kiln::codegen::cpu
