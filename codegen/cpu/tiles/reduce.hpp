#pragma once

#include "codegen/cpu/tiles/context.hpp"

namespace kiln::codegen::cpu {

/// A reduction of each row, or of each column.
void emit_reduction(TileContext& context, const Buffer& result, const ir::Op& op);

}  // namespace kiln::codegen::cpu
