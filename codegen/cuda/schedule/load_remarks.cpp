#include "codegen/cuda/schedule/load_remarks.hpp"

#include <fmt/format.h>

#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {
namespace {

/// Before layouts are assigned, whether it still may be.
bool is_shifted(const Grid& grid, const ir::Op& access) {
  if (!grid.dots.empty() || !grid.can_realign(access)) return false;
  return access.attributes.layout < 0 || grid.layouts[access.attributes.layout].run > 0;
}

}  // namespace

void remark_on_vectors(Grid& grid, const ir::Op& access, bool feeds_dot) {
  using Obstacle = ir::AccessPattern::Obstacle;
  const ir::Shape shape = shape_of_access(grid.kernel, access);
  if (access.pattern.obstacle == Obstacle::none || shape.columns == 1 ||
      access.pattern.equal_columns > 1 || is_shifted(grid, access)) {
    return;
  }
  const ir::Parameter& tensor = grid.kernel.parameters[access.parameter];
  const std::size_t vector = 16 / size_of(tensor.type.dtype);
  std::string cause;
  std::string way_out;
  switch (access.pattern.obstacle) {
    case Obstacle::layout:
      cause = "its rows are not aligned";
      way_out = fmt::format(
          "the last axis needs stride 1; its size, the other strides and the address need to be "
          "multiples of {} elements",
          vector);
      break;
    case Obstacle::start:
      cause = fmt::format("its first column is not known to be a multiple of {}", vector);
      way_out =
          fmt::format("if it is, say so for each part of it: `require start % {} == 0`", vector);
      break;
    case Obstacle::length:
      cause = fmt::format("the tile's {} columns are no multiple of {}", shape.columns, vector);
      way_out = "round the tile up: what lies outside a tensor is read as 0, and not written";
      break;
    case Obstacle::mask:
      cause = fmt::format("its 'where' may change within {} columns", vector);
      way_out = "leave the tensor's own bounds to Kiln, or use 'select' on the values";
      break;
    default:
      cause = "neighbours in a row of the tile are not neighbours along its last axis";
      way_out = "index the last axis by `start + column_index(C)`, and the others by rows";
  }
  grid.remark(access.location,
              fmt::format("'{}' is {} an element at a time: {}", tensor.name,
                          access.code == ir::Opcode::read ? "loaded" : "stored", cause),
              way_out, feeds_dot && shape.rows > 1);
}

void remark_on_unshifted_rows(Grid& grid) {
  if (!grid.dots.empty()) return;
  walk(grid.program(), [&](const ir::Op& op) {
    const bool is_access = op.code == ir::Opcode::read || op.code == ir::Opcode::write;
    if (is_access && grid.can_realign(op)) remark_on_vectors(grid, op, false);
  });
}

}  // namespace kiln::codegen::cuda
