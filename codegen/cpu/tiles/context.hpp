// What all the emitters of one grid share.
#pragma once

#include "codegen/cpu/statements.hpp"
#include "codegen/cpu/tiles/buffers.hpp"
#include "codegen/cpu/tiles/fusion.hpp"

namespace kiln::codegen::cpu {

struct TileContext {
  const ir::Kernel& kernel;
  Function& f;
  Statements& scalars;
  /// To a vector, of any dtype.
  int lanes;
  int vector_registers;
  bool uses_amx;
  Fusion fusion;
  Buffers buffers{lanes};
  /// The time of the operation that is being written.
  int now = 0;

  /// Lasts for this operation.
  Buffer temporary(DType dtype, ir::Shape shape) {
    return buffers.allocate(dtype, shape, now, now);
  }
};

}  // namespace kiln::codegen::cpu
