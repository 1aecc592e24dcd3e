// Boxes that TMA moves. It goes by their corners and the tensor's bounds, never by offsets or
// masks.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "codegen/cuda/interpreter/warp.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda::interpreter {
namespace {

/// Calls `visit` with the row and the column of each element of a box, and its address, which is 0
/// outside the tensor.
template <typename Visitor>
void for_each_in_box(const Op& op, const ir::Parameter& declared, const ir::BoundArgument& tensor,
                     DType dtype, std::vector<std::int64_t> index, Shape box,
                     const Visitor& visit) {
  const int rank = static_cast<int>(index.size());
  const std::int64_t columns = tensor.shape[declared.given_axis(rank - 1)];
  const std::uint64_t size = size_of(dtype);
  for (int row = 0; row < box.rows; ++row, ++index[op.pattern.row_axis]) {
    auto start = reinterpret_cast<std::uintptr_t>(tensor.data);
    bool is_inside = true;
    for (int axis = 0; axis + 1 < rank; ++axis) {
      const int given = declared.given_axis(axis);
      is_inside &= 0 <= index[axis] && index[axis] < tensor.shape[given];
      start += static_cast<std::uint64_t>(index[axis]) * tensor.strides[given] * size;
    }
    if (index.back() * size % 16 != 0 || (is_inside && start % 16 != 0))
      trap(op, "a box does not start at a multiple of 16 bytes");
    for (int column = 0; column < box.columns; ++column) {
      const std::int64_t last = index.back() + column;
      visit(row, column, is_inside && 0 <= last && last < columns ? start + last * size : 0);
    }
  }
}

}  // namespace

std::vector<std::int64_t> Warp::corner_of(const Op& op, int row) {
  Frame frame = Frame::of_rows(row, row + 1, 1, 1);
  std::vector<std::int64_t> corner;
  for (const Value index : ir::TileAccess(op).corner()) {
    const bool moves = std::ssize(corner) == op.pattern.row_axis && !kernel_.shape(index).is_tile();
    corner.push_back(static_cast<std::int32_t>(at(op, index, frame)->front() + (moves ? row : 0)));
  }
  return corner;
}

SlotView Warp::copy_boxes(const Op& op, BlockState& target, int first, int end) {
  const Slot& slot = slot_of(op.operands.back());
  const Buffer& buffer = grid_.buffers[slot.buffer];
  // A box is whole panels, however few of their columns the tile has.
  const Shape box{std::min(op.pattern.box_rows, end - first),
                  round_up(buffer.shape.columns, buffer.panel_columns())};
  SlotView view = target.view(op, slot);
  for (int top = first; top < end; top += box.rows) {
    if (top % 8 != 0 || buffer.shape.rows > 256) trap(op, "TMA cannot fill a slot with such boxes");
    for_each_in_box(op, kernel_.parameters[op.parameter], run_.memory.view_of(op.parameter),
                    buffer.dtype, corner_of(op, top), box,
                    [&](int row, int column, std::uint64_t address) {
                      view.store(top + row, column,
                                 address != 0 ? run_.memory.load(op, address, buffer.dtype) : 0);
                    });
  }
  return view;
}

void Warp::copy_by_tma(const Op& op) {
  const Slot& slot = slot_of(op.operands.back());
  const bool is_multicast = op.attributes.flag;
  const int rank = static_cast<int>(block_.number()) % grid_.cluster;
  const int rows = grid_.buffers[slot.buffer].shape.rows / (is_multicast ? 2 : 1);
  const int first = is_multicast ? rank * rows : 0;
  const auto write_into = [&](BlockState& target) {
    return Access{&op, Access::Kind::write,
                  target.tick(target.ring_slot(op, slot).timelines.at(rank)), true};
  };
  const Access own = write_into(block_);
  note(slot, copy_boxes(op, block_, first, first + rows), own);
  publish(op, slot, own.stamp);
  if (!is_multicast) return;
  const Access other = write_into(partner_);
  partner_.note_shared(slot, copy_boxes(op, partner_, first, first + rows), other, clock_);
  partner_.ring_slot(op, slot).full.deliver(op, phase_of(slot), clock_after(other.stamp));
}

void Warp::store_async(const Op& op) {
  const Slot& slot = slot_of(op.operands.back());
  const Buffer& buffer = grid_.buffers[slot.buffer];
  const Layout& layout = grid_.layouts[op.attributes.layout];
  const Shape box{16, layout.warp_columns(buffer.shape)};
  const int left = index_ / layout.warps_down() * box.columns;
  SlotView by_tma = block_.view(op, slot);
  SlotView by_lanes = by_tma;
  const Access access{&op, op.is_atomic ? Access::Kind::add : Access::Kind::write,
                      block_.tick(store_writes_), true};
  for (int top = index_ % layout.warps_down() * box.rows; top < buffer.shape.rows;
       top += layout.row_period()) {
    std::vector<std::int64_t> corner = corner_of(op, top);
    // A box cannot start before its tensor does.
    if (corner[op.pattern.row_axis] < 0 || corner.back() < 0) {
      Frame frame = Frame::of_rows(top, top + box.rows, 1, box.columns, left);
      write(op, buffer.dtype, frame, Tile(1), Tile::of(frame.size(), [&](Index i) {
              return by_lanes.load(frame.row(i), frame.column(i)).bits;
            }));
      continue;
    }
    Frame first = Frame::of_rows(top, top + 1, 1, 1, left);
    if (at(op, ir::TileAccess(op).mask(), first)->front() == 0) continue;
    corner.back() += left;
    for_each_in_box(op, kernel_.parameters[op.parameter], run_.memory.view_of(op.parameter),
                    buffer.dtype, std::move(corner), box,
                    [&](int row, int column, std::uint64_t address) {
                      const ir::Scalar value = by_tma.load(top + row, left + column);
                      if (address != 0) store_global(access, address, value);
                    });
  }
  note(slot, std::move(by_lanes), by_threads(op, Access::Kind::read));
  note(slot, std::move(by_tma), {&op, Access::Kind::read, block_.tick(store_reads_), true});
}

}  // namespace kiln::codegen::cuda::interpreter
