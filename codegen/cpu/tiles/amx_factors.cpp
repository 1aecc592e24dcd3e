#include "codegen/cpu/tiles/amx_factors.hpp"

#include <optional>

#include "codegen/cpu/tiles/butterfly.hpp"
#include "codegen/cpu/tiles/sweep.hpp"

namespace kiln::codegen::cpu {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

constexpr int step_depth = 2 * amx_side;
constexpr Type run_type{DType::bf16, step_depth};
/// Any type of 32 bits would do, but this one's transposes compile fastest.
constexpr Type pairs_type{DType::f32, amx_side};

int padded_depth(int depth) { return (depth + step_depth - 1) / step_depth * step_depth; }

const Op* deferred_as(const TileContext& context, Value value, Opcode code) {
  const Op* op = context.fusion.definition(value);
  return context.fusion.is_deferred(value) && op->code == code ? op : nullptr;
}

Position across(const Operand& row, const Operand& column) {
  return {row, column, Position::Direction::across, amx_side};
}

/// A factor's vector at `first`, then that at `second` or else zeros.
Operand two_vectors(TileContext& context, bool is_whole, Value factor, const Position& first,
                    const std::optional<Position>& second) {
  Function& f = context.f;
  const Op* cast = deferred_as(context, factor, Opcode::cast);
  const bool narrows = cast != nullptr && context.kernel.dtype(cast->operands[0]) == DType::f32;
  const Value source = narrows ? cast->operands[0] : factor;
  Elements elements(context, is_whole);
  const Operand low = elements.spread(source, first);
  const Operand high =
      second ? elements.spread(source, *second) : constant({low.type.dtype, 0}, amx_side);
  if (!narrows) {
    return f.shuffle(low, high, sequence(run_type.with(DType::i32), [](int lane) { return lane; }));
  }
  // This rounds as a cast does, but flushes subnormals, which AMX would do next.
  const std::string both = f.call("<32 x bfloat>", "llvm.x86.avx512bf16.cvtne2ps2bf16.512",
                                  {{high.type.text(), high.text}, {low.type.text(), low.text}});
  return f.value(run_type, "bitcast <32 x bfloat> {} to {}", both, run_type.text());
}

/// `count` elements of a row, which is 16 or 32, and zeros up to 32.
Operand run_of(TileContext& context, bool is_whole, Value factor, const Operand& row,
               const Operand& column, int count) {
  std::optional<Position> second;
  if (count > amx_side) second = across(row, context.f.binary("add", column, integer(amx_side)));
  return two_vectors(context, is_whole, factor, across(row, column), second);
}

void with_fast_path(TileContext& context, Value factor, const std::function<void(bool)>& body) {
  with_fast_path(context, Op{.code = Opcode::broadcast, .operands = {factor}}, body);
}

void fill_rows(TileContext& context, const Buffer& buffer, Value factor, bool is_whole) {
  Function& f = context.f;
  const ir::Shape shape = context.kernel.shape(factor);
  f.count(integer(0), integer(shape.rows), 1, [&](const Operand& row) {
    for_blocks(f, shape.columns, step_depth, is_whole ? 2 : 1, [&](const Operand& column, int n) {
      const Operand run = run_of(context, is_whole, factor, row, column, n);
      store(f, run, buffer.pointer(f, row, column));
    });
  });
}

void fill_interleaved(TileContext& context, const Buffer& buffer, Value factor, bool is_whole) {
  Function& f = context.f;
  const ir::Shape shape = context.kernel.shape(factor);
  const Operand in_turns =
      sequence(run_type.with(DType::i32), [](int lane) { return lane / 2 + lane % 2 * amx_side; });
  f.count(integer(0), integer(shape.rows / 2), 1, [&](const Operand& pair) {
    const Operand even = f.binary("add", pair, pair);
    const Operand odd = f.binary("add", even, integer(1));
    for_blocks(f, shape.columns, amx_side, is_whole ? 4 : 1, [&](const Operand& column, int /*n*/) {
      const Operand rows =
          two_vectors(context, is_whole, factor, across(even, column), across(odd, column));
      store(f, f.shuffle(rows, rows, in_turns), buffer.pointer(f, pair, column));
    });
  });
}

/// Stores zeros from the place (`first_row`, `column`) down, a vector to each row.
void clear_strip(Function& f, const Buffer& buffer, int first_row, const Operand& column) {
  f.count(integer(first_row), integer(buffer.shape.rows), 1, [&](const Operand& row) {
    store(f, constant({buffer.dtype, 0}, amx_side), buffer.pointer(f, row, column));
  });
}

/// The pairs of a transposed factor lie together in its source, so it is a transpose of words.
void fill_transposed_pairs(TileContext& context, const Buffer& buffer, const Buffer& source) {
  Function& f = context.f;
  for_blocks(f, buffer.shape.columns, amx_side, 1, [&](const Operand& column, int /*n*/) {
    for_blocks(f, buffer.shape.rows, amx_side, 1, [&](const Operand& pair, int /*n*/) {
      const Operand depth = f.binary("add", pair, pair);
      std::vector<Operand> square(amx_side);
      for (int i = 0; i < amx_side; ++i) {
        square[i] =
            load(f, pairs_type, source.pointer(f, f.binary("add", column, integer(i)), depth));
      }
      transpose_square(f, square);
      for (int i = 0; i < amx_side; ++i) {
        store(f, square[i], buffer.pointer(f, f.binary("add", pair, integer(i)), column));
      }
    });
  });
}

}  // namespace

Buffer pack_left(TileContext& context, Value factor) {
  const auto [rows, depth] = context.kernel.shape(factor);
  const Buffer* stored = context.buffers.find(factor);
  if (stored != nullptr && depth == padded_depth(depth)) return *stored;
  const Buffer buffer = context.temporary(DType::bf16, {rows, padded_depth(depth)});
  if (deferred_as(context, factor, Opcode::transpose) != nullptr) {
    fill(context, buffer, *context.fusion.definition(factor));
    if (depth < padded_depth(depth)) clear_strip(context.f, buffer, 0, integer(depth));
  } else {
    with_fast_path(context, factor,
                   [&](bool is_whole) { fill_rows(context, buffer, factor, is_whole); });
  }
  return buffer;
}

Buffer pack_right(TileContext& context, Value factor) {
  const ir::Shape shape = context.kernel.shape(factor);
  const Buffer buffer =
      context.temporary(pairs_type.dtype, {padded_depth(shape.rows) / 2, shape.columns});
  if (const Op* transpose = deferred_as(context, factor, Opcode::transpose)) {
    fill_transposed_pairs(context, buffer, pack_left(context, transpose->operands[0]));
    return buffer;
  }
  with_fast_path(context, factor,
                 [&](bool is_whole) { fill_interleaved(context, buffer, factor, is_whole); });
  if (shape.rows < padded_depth(shape.rows)) {
    context.f.count(integer(0), integer(shape.columns), amx_side, [&](const Operand& column) {
      clear_strip(context.f, buffer, shape.rows / 2, column);
    });
  }
  return buffer;
}

}  // namespace kiln::codegen::cpu
