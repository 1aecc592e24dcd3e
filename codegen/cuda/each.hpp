// An `each` on a GPU: a block takes one chunk of one member, and a thread a few of its elements.
#pragma once

#include "codegen/cuda/statements.hpp"
#include "ir/program.hpp"

namespace kiln::codegen::cuda {

struct EachGeometry {
  int threads = 0;
  int lanes = 0;
};

EachGeometry geometry_of(const ir::Kernel& kernel, const ir::Op& each);

/// The variable `chunk` must hold the index of the block's chunk within its member.
void emit_each(const ir::Kernel& kernel, const ir::Stage& stage, Statements& statements,
               detail::CodeWriter& out);

}  // namespace kiln::codegen::cuda
