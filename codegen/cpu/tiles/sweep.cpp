#include "codegen/cpu/tiles/sweep.hpp"

#include <set>

#include "codegen/cpu/arithmetic.hpp"
#include "codegen/cpu/tiles/butterfly.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cpu {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;
using Direction = Position::Direction;

void for_each_index(Function& f, int count, const std::function<void(const Operand&)>& body) {
  for_blocks(f, count, 1, 1, [&](const Operand& index, int /*size*/) { body(index); });
}

void sweep(TileContext& context, bool is_whole, ir::Shape shape, const PositionVisitor& visit) {
  if (shape.columns > 1) {
    return for_each_index(context.f, shape.rows, [&](const Operand& row) {
      sweep_row(context, is_whole, row, shape.columns, visit);
    });
  }
  for_blocks(context.f, shape.rows, context.lanes, 1, [&](const Operand& row, int live) {
    Elements elements(context, is_whole);
    visit(elements, {row, integer(0), Direction::down, live});
  });
}

Operand as_stored(TileContext& context, const Buffer& buffer, const Operand& value) {
  return arithmetic(context.f, Opcode::cast, {context.f.splat(value, context.lanes)}, buffer.dtype);
}

/// A vector from each of `count` rows, from `first` down, in the buffer's dtype. Masks make long
/// code, so at an edge a loop first puts the vectors in memory.
std::vector<Operand> square_of(TileContext& context, const Buffer& buffer, Value source,
                               bool is_whole, const Position& first, int count) {
  Function& f = context.f;
  Elements elements(context, is_whole);
  const auto compute = [&](const Operand& i) {
    Position position = first;
    position.row = f.binary("add", first.row, i);
    return as_stored(context, buffer, elements.at(source, position));
  };
  std::vector rows(context.lanes, constant({buffer.dtype, 0}, context.lanes));
  if (is_whole) {
    for (int i = 0; i < count; ++i) rows[i] = compute(integer(i));
    return rows;
  }
  const Buffer stage = context.temporary(buffer.dtype, {context.lanes, context.lanes});
  const auto place = [&](const Operand& i) { return stage.pointer(f, i, integer(0)); };
  for_each_index(f, count, [&](const Operand& i) {
    const Operand row = compute(i);
    store(f, row, place(i));
  });
  for (int i = 0; i < count; ++i) rows[i] = load(f, rows[i].type, place(integer(i)));
  return rows;
}

void fill_transposed(TileContext& context, const Buffer& buffer, Value source, bool is_whole) {
  Function& f = context.f;
  const ir::Shape shape = context.kernel.shape(source);
  for_blocks(f, shape.rows, context.lanes, 1, [&](const Operand& row, int rows) {
    for_blocks(f, shape.columns, context.lanes, 1, [&](const Operand& column, int columns) {
      const Position first{row, column, Direction::across, columns};
      std::vector square = square_of(context, buffer, source, is_whole, first, rows);
      transpose_square(f, square);
      for (int i = 0; i < columns; ++i) {
        store(f, square[i], buffer.pointer(f, f.binary("add", column, integer(i)), row));
      }
    });
  });
}

}  // namespace

void for_blocks(Function& f, int count, int size, int unrolled,
                const std::function<void(const Operand& first, int size)>& body) {
  const int whole = count / size * size;
  if (count / size > unrolled) {
    f.count(integer(0), integer(whole), size, [&](const Operand& first) { body(first, size); });
  } else {
    for (int first = 0; first < whole; first += size) body(integer(first), size);
  }
  if (whole < count) body(integer(whole), count - whole);
}

void sweep_row(TileContext& context, bool is_whole, const Operand& row, int columns,
               const PositionVisitor& visit) {
  // Masks make long code, and run only at the edges.
  const int together = context.lanes * (is_whole ? 4 : 1);
  for_blocks(context.f, columns, together, 1, [&](const Operand& first, int size) {
    Elements elements(context, is_whole);
    for_blocks(context.f, size, context.lanes, size, [&](const Operand& step, int live) {
      visit(elements, {row, context.f.binary("add", first, step), Direction::across, live});
    });
  });
}

void with_fast_path(TileContext& context, const Op& op,
                    const std::function<void(bool is_whole)>& body) {
  std::set<Value> tests;
  const auto note = [&](const Op& part) {
    if (part.code != Opcode::read && part.code != Opcode::write) return;
    tests.insert(ir::TileAccess(part).is_whole());
  };
  note(op);
  for (const Value operand : op.operands) {
    context.fusion.for_each_part(operand, [&](Value part) {
      if (context.fusion.is_deferred(part)) note(*context.fusion.definition(part));
    });
  }
  if (tests.empty()) return body(true);
  Operand all = integer(1, {DType::boolean});
  for (const Value test : tests) all = context.f.binary("and", all, context.scalars.get(test));
  context.f.when(all, [&] { body(true); }, [&] { body(false); });
}

void fill(TileContext& context, const Buffer& buffer, const Op& op) {
  with_fast_path(context, op, [&](bool is_whole) {
    if (is_full_transpose(context.kernel, op)) {
      return fill_transposed(context, buffer, op.operands[0], is_whole);
    }
    sweep(context, is_whole, buffer.shape, [&](Elements& elements, const Position& position) {
      const Operand value = as_stored(context, buffer, elements.compute(op, position));
      store(context.f, value, buffer.pointer(context.f, position.row, position.column));
    });
  });
}

void fill(TileContext& context, const Buffer& buffer, Value value) {
  if (context.fusion.is_deferred(value) && context.kernel.shape(value) == buffer.shape) {
    return fill(context, buffer, *context.fusion.definition(value));
  }
  fill(context, buffer, Op{.code = Opcode::broadcast, .operands = {value}, .results = {value}});
}

void copy(TileContext& context, const Buffer& to, const Buffer& from) {
  Function& f = context.f;
  sweep(context, true, to.shape, [&](Elements& /*elements*/, const Position& at) {
    const Operand value = load(f, {from.dtype, context.lanes}, from.pointer(f, at.row, at.column));
    store(f, value, to.pointer(f, at.row, at.column));
  });
}

void emit_gather(TileContext& context, const Buffer& result, const Op& op) {
  Function& f = context.f;
  const Value tile = op.operands[0];
  const ir::Shape shape = context.kernel.shape(tile);
  const Buffer* stored = context.buffers.find(tile);
  const Buffer source = stored != nullptr ? *stored : context.temporary(result.dtype, shape);
  if (stored == nullptr) fill(context, source, tile);
  sweep(context, false, result.shape, [&](Elements& elements, const Position& position) {
    const Type offsets{DType::i32, context.lanes};
    Operand inside = integer(1, offsets.with(DType::boolean));
    const auto index = [&](Value value, int size) {
      // As unsigned, a negative index is too large as well.
      const DType wide = size_of(context.kernel.dtype(value)) == 8 ? DType::u64 : DType::u32;
      const Operand x = arithmetic(f, Opcode::cast, {elements.spread(value, position)}, wide);
      inside = f.binary("and", inside, f.compare("icmp ult", x, integer(size, x.type)));
      return arithmetic(f, Opcode::cast, {x}, DType::i32);
    };
    const Operand row =
        f.binary("mul", index(op.operands[1], shape.rows), integer(source.pitch, offsets));
    const Operand offset = f.binary("add", row, index(op.operands[2], shape.columns));
    const std::string pointers =
        advance(f, source.pointer(f, integer(0), integer(0)), source.dtype, offset);
    store(f, gather(f, offsets.with(source.dtype), pointers, inside),
          result.pointer(f, position.row, position.column));
  });
}

void emit_atomic(TileContext& context, const Op& write, const Buffer* old) {
  const ir::Shape shape = shape_of_access(context.kernel, write);
  for_each_index(context.f, shape.rows, [&](const Operand& row) {
    for_each_index(context.f, shape.columns, [&](const Operand& column) {
      Elements(context, false).update(write, {row, column}, old);
    });
  });
}

void emit_write(TileContext& context, const Op& write) {
  if (write.is_atomic) return emit_atomic(context, write, nullptr);
  const ir::Shape shape = shape_of_access(context.kernel, write);
  with_fast_path(context, write, [&](bool is_whole) {
    sweep(context, is_whole, shape,
          [&](Elements& elements, const Position& position) { elements.write(write, position); });
  });
}

}  // namespace kiln::codegen::cpu
