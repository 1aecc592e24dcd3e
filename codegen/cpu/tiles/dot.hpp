#pragma once

#include "codegen/cpu/tiles/context.hpp"

namespace kiln::codegen::cpu {

/// `result` may be the buffer of what the dot adds to, but not that of a factor.
void emit_dot(TileContext& context, const Buffer& result, const ir::Op& dot);

}  // namespace kiln::codegen::cpu
