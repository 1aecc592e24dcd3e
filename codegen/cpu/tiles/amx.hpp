// A bf16 `dot` on Intel's Advanced Matrix Extensions: eight registers of 16 rows of 64 bytes.
#pragma once

#include "codegen/cpu/tiles/context.hpp"
#include "codegen/target.hpp"

namespace kiln::codegen::cpu {

/// Whether `op` is a dot of bf16 whose three sizes are multiples of 16.
bool suits_amx(const ir::Kernel& kernel, const ir::Op& op);
/// Whether the target has AMX, and some dot of the grid suits it.
bool uses_amx(const ir::Kernel& kernel, const ir::Op& grid, const Target& target);

/// A task calls these first and last, since other code on its thread may shape the registers
/// otherwise, and the system saves 8 KiB at each switch for as long as they are in use.
void configure_amx(Function& f);
void release_amx(Function& f);

/// As emit_dot, for a dot that suits AMX.
void emit_amx_dot(TileContext& context, const Buffer& result, const ir::Op& dot);

}  // namespace kiln::codegen::cpu
