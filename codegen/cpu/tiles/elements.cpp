#include "codegen/cpu/tiles/elements.hpp"

#include <utility>

#include "codegen/cpu/arithmetic.hpp"
#include "codegen/cpu/atomics.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cpu {
namespace {

using ir::Op;
using ir::Opcode;
using Direction = Position::Direction;

/// Where a tile that repeats has the position's elements.
Position within(ir::Shape shape, Position position) {
  if (shape.rows == 1) position.row = integer(0);
  if (shape.columns == 1) position.column = integer(0);
  const int extent = position.direction == Direction::down ? shape.rows : shape.columns;
  return extent == 1 ? Position{position.row, position.column} : position;
}

Position transposed(Position position) {
  std::swap(position.row, position.column);
  if (position.direction == Direction::none) return position;
  position.direction = position.direction == Direction::down ? Direction::across : Direction::down;
  return position;
}

}  // namespace

Operand Elements::at(ir::Value value, Position position) {
  const ir::Shape shape = context_.kernel.shape(value);
  if (!shape.is_tile()) return context_.scalars.get(value);
  position = within(shape, position);
  const auto [entry, is_new] = known_.try_emplace(
      {value, position.row.text, position.column.text, position.direction, position.live});
  if (!is_new) return entry->second;
  if (context_.fusion.is_deferred(value)) {
    return entry->second = compute(*context_.fusion.definition(value), position);
  }
  const Buffer& buffer = *context_.buffers.find(value);
  return entry->second = load(f_, {buffer.dtype, lanes_at(position)},
                              buffer.pointer(f_, position.row, position.column));
}

Operand Elements::spread(ir::Value value, const Position& position) {
  return f_.splat(at(value, position), lanes_at(position));
}

Operand Elements::index(const Operand& first, const Position& position) {
  Operand start = f_.splat(f_.convert("trunc", first, DType::i32), lanes_at(position));
  if (start.type.lanes == 0) return start;
  return f_.binary("add", start, sequence(start.type, [](int lane) { return lane; }));
}

Operand Elements::compute(const Op& op, const Position& position) {
  const Type type{context_.kernel.dtype(op.result()), lanes_at(position)};
  switch (op.code) {
    case Opcode::row_index: return index(position.row, position);
    case Opcode::column_index: return index(position.column, position);
    case Opcode::broadcast: return at(op.operands[0], position);
    case Opcode::transpose: return at(op.operands[0], transposed(position));
    case Opcode::read: {
      const auto [pointer, is_scattered, mask] = address(op, type.dtype, position);
      return is_scattered ? gather(f_, type, pointer, *mask) : load(f_, type, pointer, mask);
    }
    default: break;
  }
  std::vector<Operand> operands;
  operands.reserve(op.operands.size());
  for (const ir::Value operand : op.operands) operands.push_back(spread(operand, position));
  return arithmetic(f_, op.code, operands, type.dtype);
}

void Elements::write(const Op& op, const Position& position) {
  const Operand value = spread(op.operands.back(), position);
  const auto [pointer, is_scattered, mask] = address(op, value.type.dtype, position);
  if (is_scattered) return scatter(f_, value, pointer, *mask);
  store(f_, value, pointer, mask);
}

void Elements::update(const Op& op, const Position& position, const Buffer* old) {
  const Operand value = at(op.operands.back(), position);
  const Address target = address(op, value.type.dtype, position);
  const auto keep = [&](const Operand& found) {
    if (old != nullptr) store(f_, found, old->pointer(f_, position.row, position.column));
  };
  keep(constant({value.type.dtype, 0}));
  f_.when(*target.mask, [&] { update_atomically(f_, op.combiner, value, target.pointer, keep); });
}

Mask Elements::live_lanes(const Position& position) const {
  if (position.live >= lanes_at(position)) return std::nullopt;
  return sequence({DType::boolean, context_.lanes},
                  [&](int lane) { return lane < position.live ? 1 : 0; });
}

Elements::Address Elements::address(const Op& access, DType dtype, const Position& position) {
  const ir::TileAccess operands(access);
  Address result{.mask = live_lanes(position)};
  if (!is_whole_) {
    const Operand own = spread(operands.mask(), position);
    result.mask = result.mask ? f_.binary("and", *result.mask, own) : own;
  }
  result.is_scattered =
      position.direction != Direction::none &&
      !(position.direction == Direction::down ? access.pattern.has_adjacent_rows
                                              : access.pattern.has_adjacent_columns);
  if (result.is_scattered && !result.mask) {
    result.mask = integer(1, {DType::boolean, context_.lanes});
  }
  const Operand offset = result.is_scattered
                             ? spread(operands.offset(), position)
                             : at(operands.offset(), {position.row, position.column});
  result.pointer = pointer_to(f_, context_.scalars.get(operands.address()), dtype, offset);
  return result;
}

}  // namespace kiln::codegen::cpu
