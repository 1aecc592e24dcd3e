// An `each` on a GPU: a block takes one chunk of one member, or a few in turn, and a thread takes
// some elements of each.
#pragma once

#include "codegen/cuda/statements.hpp"
#include "ir/program.hpp"

namespace kiln::codegen::cuda {

struct EachGeometry {
  int threads = 0;
  int lanes = 0;
  int turns = 1;

  [[nodiscard]] int chunk() const { return threads * lanes; }
};

EachGeometry geometry_of(const ir::Kernel& kernel, const ir::Op& each, bool is_list);

/// How the totals of one chunk lie in memory. One block reads them all, so they lie close.
struct PartialsLayout {
  int bytes_of_total = 0;
  int words = 0;
};

PartialsLayout partials_layout(const ir::Kernel& kernel, const ir::Stage& stage);

/// The variable `chunk` must hold the number of the block within its member.
void emit_each(const ir::Kernel& kernel, const ir::Stage& stage, const EachGeometry& geometry,
               Statements& statements, detail::CodeWriter& out);

}  // namespace kiln::codegen::cuda
