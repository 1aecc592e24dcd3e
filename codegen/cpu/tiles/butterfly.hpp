// Work on a square of elements that is held in registers, one vector to a row.
#pragma once

#include <vector>

#include "codegen/cpu/function.hpp"
#include "ir/opcode.hpp"

namespace kiln::codegen::cpu {

void transpose_square(Function& f, std::vector<Operand>& rows);

/// Lane i of the result joins the lanes of row i. That takes about one operation a row, where
/// reducing each row alone takes log2(lanes).
Operand join_rows(Function& f, ir::Opcode combiner, std::vector<Operand> rows);

}  // namespace kiln::codegen::cpu
