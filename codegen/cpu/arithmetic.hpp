// Arithmetic as LLVM instructions that give the bits of ir/evaluate.hpp.
#pragma once

#include <vector>

#include "codegen/cpu/function.hpp"
#include "ir/opcode.hpp"

namespace kiln::codegen::cpu {

/// The operands have one number of lanes. Only a cast, a bitcast and a select take narrow floats.
Operand arithmetic(Function& f, ir::Opcode code, const std::vector<Operand>& operands,
                   DType result);

}  // namespace kiln::codegen::cpu
