// What threads move into and out of shared memory themselves.
#include <algorithm>
#include <utility>

#include "codegen/cuda/interpreter/warp.hpp"

namespace kiln::codegen::cuda::interpreter {

std::optional<Frame> Warp::share_of(Shape extent) const {
  if (index_ >= extent.rows) return std::nullopt;
  return Frame::of_rows(index_, extent.rows, role_warps(), extent.columns);
}

void Warp::store_shared(const Op& op) {
  const Slot& slot = slot_of(op.operands[1]);
  const Buffer& buffer = grid_.buffers[slot.buffer];
  Frame frame = frame_of(op);
  const SharedTile values = at(op, op.operands[0], frame);
  const Tile inside = owned(op, frame);
  SlotView view = block_.view(op, slot);
  for_each_index(frame.size(), [&](Index i) {
    if (inside[i] == 0) return;
    int row = frame.row(i);
    int column = frame.column(i);
    if (op.attributes.flag) std::swap(row, column);
    view.store(row, column, (*values)[i]);
  });
  const std::optional<Frame> share = share_of(buffer.padded);
  if (share && buffer.pads_with_zeros && grid_.storage(op.operands[0]) != Storage::packed) {
    const Tile is_kept = share->inside(buffer.shape, true);
    for_each_index(share->size(), [&](Index i) {
      if (is_kept[i] == 0) view.store(share->row(i), share->column(i), 0);
    });
  }
  note(slot, std::move(view), by_threads(op, Access::Kind::write));
}

void Warp::load_shared(const Op& op) {
  const Slot& slot = slot_of(op.operands[0]);
  const Shape shape = kernel_.shape(op.result());
  const Frame frame = frame_of(op);
  SlotView view = block_.view(op, slot);
  define(op, Tile::of(frame.size(), [&](Index i) {
           int row = std::min(frame.row(i), shape.rows - 1);
           int column = std::min(frame.column(i), shape.columns - 1);
           if (op.attributes.flag) std::swap(row, column);
           return view.load(row / std::max(op.attributes.number, 1), column).bits;
         }));
  note(slot, std::move(view), by_threads(op, Access::Kind::read));
}

void Warp::gather(const Op& op) {
  const Slot& slot = slot_of(op.operands[0]);
  const Shape shape = kernel_.shape(op.operands[0]);
  const Value row = op.operands[op.attributes.flag ? 2 : 1];
  const Value column = op.operands[op.attributes.flag ? 1 : 2];
  Frame frame = frame_of(op);
  const SharedTile rows = at(op, row, frame);
  const SharedTile columns = at(op, column, frame);
  SlotView view = block_.view(op, slot);
  define(op, Tile::of(frame.size(), [&](Index i) -> std::uint64_t {
           const ir::WideInt down = ir::Scalar{kernel_.dtype(row), (*rows)[i]}.to_integer();
           const ir::WideInt across = ir::Scalar{kernel_.dtype(column), (*columns)[i]}.to_integer();
           if (down < 0 || down >= shape.rows || across < 0 || across >= shape.columns) return 0;
           return view.load(static_cast<int>(down), static_cast<int>(across)).bits;
         }));
  note(slot, std::move(view), by_threads(op, Access::Kind::read));
}

void Warp::clear(const Op& op) {
  const Slot& slot = slot_of(op.operands[1]);
  std::optional<Frame> share = share_of(kernel_.shape(op.operands[1]));
  if (!share) return;
  Frame& frame = *share;
  const SharedTile is_kept = at(op, op.operands[0], frame);
  SlotView view = block_.view(op, slot);
  for_each_index(frame.size(), [&](Index i) {
    if ((*is_kept)[i] == 0) view.store(frame.row(i), frame.column(i), 0);
  });
  note(slot, std::move(view), by_threads(op, Access::Kind::write));
}

void Warp::copy(const Op& op) {
  const Slot& slot = slot_of(op.operands.back());
  const Buffer& buffer = grid_.buffers[slot.buffer];
  if (buffer.fill == Buffer::Fill::tma) return copy_by_tma(op);
  SlotView view = block_.view(op, slot);
  if (const auto share = share_of(buffer.pads_with_zeros ? buffer.padded : buffer.shape)) {
    const Frame& target = *share;
    Frame source{Tile::of(target.rows.size(),
                          [&](Index i) { return target.row(i) * op.pattern.equal_rows; }),
                 target.columns};
    const Tile values = read(op, buffer.dtype, source, target.inside(buffer.shape, true));
    for_each_index(target.size(),
                   [&](Index i) { view.store(target.row(i), target.column(i), values[i]); });
  }
  const Access access = buffer.fill == Buffer::Fill::vectors
                            ? Access{&op, Access::Kind::write, block_.tick(copies_)}
                            : by_threads(op, Access::Kind::write);
  note(slot, std::move(view), access);
  if (buffer.sync == Buffer::Sync::ring) publish(op, slot, access.stamp);
}

}  // namespace kiln::codegen::cuda::interpreter
