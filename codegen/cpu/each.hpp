// An `each` on the CPU: a task takes a run of chunks, and goes through each a vector at a time.
#pragma once

#include <cstdint>

#include "codegen/cpu/statements.hpp"
#include "ir/program.hpp"

namespace kiln::codegen::cpu {

/// Works on the chunks from %first up to %end. Returns how many bytes of %local that takes.
std::int64_t emit_each(const ir::Stage& stage, const ir::Dependences& dependences,
                       Statements& statements, Function& function, int lanes);

}  // namespace kiln::codegen::cpu
