// Loops over tiles, whose sizes are known when they are written.
#pragma once

#include <functional>

#include "codegen/cpu/tiles/elements.hpp"

namespace kiln::codegen::cpu {

/// Covers `count` items in blocks of `size`, and a smaller one for the rest. Up to `unrolled`
/// whole blocks are written out; more make a loop.
void for_blocks(Function& f, int count, int size, int unrolled,
                const std::function<void(const Operand& first, int size)>& body);

using PositionVisitor = std::function<void(Elements&, const Position&)>;

/// The vectors of one row of `columns` elements.
void sweep_row(TileContext& context, bool is_whole, const Operand& row, int columns,
               const PositionVisitor& visit);

/// Writes `body` for the case that `op`'s own access, and every read that is deferred into `op`,
/// needs no mask; and again for the other case, if there is any such access.
void with_fast_path(TileContext& context, const ir::Op& op,
                    const std::function<void(bool is_whole)>& body);

/// Stores what an elementwise operation, a read or a transpose gives. A buffer of f32 also takes
/// 16-bit floats.
void fill(TileContext& context, const Buffer& buffer, const ir::Op& op);
/// The same for any value, which repeats to the buffer's shape.
void fill(TileContext& context, const Buffer& buffer, ir::Value value);
void copy(TileContext& context, const Buffer& to, const Buffer& from);

void emit_gather(TileContext& context, const Buffer& result, const ir::Op& op);

void emit_write(TileContext& context, const ir::Op& write);
/// `old`, unless null, gets what the elements held.
void emit_atomic(TileContext& context, const ir::Op& write, const Buffer* old);

}  // namespace kiln::codegen::cpu
