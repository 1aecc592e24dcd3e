#pragma once

#include "codegen/cpu/memory.hpp"
#include "ir/opcode.hpp"

namespace kiln::codegen::cpu {

/// Joins `value` to one element, with no order among threads. `take`, if there is one, writes what
/// is to be done with the element's old value, and may be called for several paths.
void update_atomically(Function& f, ir::Opcode combiner, const Operand& value,
                       const std::string& pointer,
                       const std::function<void(const Operand&)>& take = {});

}  // namespace kiln::codegen::cpu
