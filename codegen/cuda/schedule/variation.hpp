#pragma once

#include <unordered_set>

#include "codegen/cuda/schedule/editing.hpp"

namespace kiln::codegen::cuda {

/// The values that may differ between two programs which are at the same point of `program`.
std::unordered_set<Value> varying_by_program(const Block& program);

/// Whether a loop or a branch that programs may take differently holds an operation with this code.
bool is_under_varying_control(const Block& program, Opcode code);

}  // namespace kiln::codegen::cuda
