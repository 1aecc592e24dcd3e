// What a warp does with its share of each tile.
#include <fmt/format.h>

#include <algorithm>

#include "codegen/cuda/interpreter/warp.hpp"

namespace kiln::codegen::cuda::interpreter {

Frame Warp::frame_of(const Op& op) const {
  return Frame::in_layout(grid_.layouts.at(op.attributes.layout), grid_.extent_of(op), index_);
}

SharedTile Warp::at(const Op& user, Value value, Frame& frame) {
  if (kernel_.shape(value).is_tile() && grid_.storage(value) == Storage::rematerialized) {
    if (!frame.known.contains(value)) {
      const Op& op = *run_.definitions[value];
      frame.known.emplace(
          value, std::make_shared<Tile>(op.code == Opcode::read
                                            ? read(op, kernel_.dtype(value), frame, Tile(1))
                                            : compute(op, frame)));
    }
    return frame.known.at(value);
  }
  const Held& held = values_[value];
  if (held.tile == nullptr)
    trap(user, fmt::format("'{}' uses a value that this role lacks", info(user.code).name));
  if (held.mma != nullptr && !held.mma->is_named) {
    trap(user, fmt::format("'{}' reads the result of the MMA at line {} before its wait",
                           info(user.code).name, held.mma->op->location.line));
  }
  return held.tile;
}

Tile Warp::compute(const Op& op, Frame& frame) {
  if (op.code == Opcode::row_index) return frame.rows;
  if (op.code == Opcode::column_index) return frame.columns;
  const SharedTile a = at(op, op.operands.front(), frame);
  if (op.code == Opcode::convert && op.attributes.flag) {
    return Tile::of(frame.size(), [&](Index i) {
      const int column = fragment_column(frame.column(i));
      return (*a)[{i.row, column / 8 * 2 + column % 2, i.lane / 4 * 4 + column % 8 / 2}];
    });
  }
  if (op.code == Opcode::broadcast || op.code == Opcode::convert) return *a;
  const SharedTile b = at(op, op.operands[op.operands.size() / 2], frame);
  if (op.code == Opcode::columns_below) {
    return Tile::of(a->size() | b->size() | frame.columns.size(), [&](Index i) {
      const std::int64_t index = std::int64_t{static_cast<std::int32_t>((*a)[i])} + frame.column(i);
      const auto limit = static_cast<std::int32_t>((*b)[i]);
      return index < limit || (op.attributes.flag && index == limit) ? 1 : 0;
    });
  }
  const ir::Evaluator evaluate =
      ir::evaluator(op.code, kernel_.dtype(op.operands.back()), kernel_.dtype(op.result()));
  if (evaluate == nullptr)
    trap(op, fmt::format("'{}' has no meaning in a scheduled grid", info(op.code).name));
  return apply(evaluate, *a, *b, *at(op, op.operands.back(), frame));
}

Tile Warp::owned(const Op& op, const Frame& frame) const {
  const bool holds_copies = 32 * index_ >= grid_.layouts[op.attributes.layout].threads;
  return holds_copies ? Tile(0) : frame.inside(grid_.extent_of(op), true);
}

void Warp::reduce(const Op& op) {
  Frame frame = frame_of(op);
  const SharedTile source = at(op, op.operands[0], frame);
  const Tile inside = frame.inside(grid_.extent_of(op), false);
  const DType dtype = kernel_.dtype(op.result());
  const ir::Evaluator join = ir::evaluator(combiner_of(op.code), dtype, dtype);
  Index size = frame.size();
  (is_row_reduction(op.code) ? size.column : size.row) = 1;
  Tile totals(ir::identity_of(combiner_of(op.code), dtype).bits, size);
  for_each_index(frame.size(), [&](Index i) {
    if (inside[i] != 0) totals[i] = join(totals[i], (*source)[i], 0);
  });
  define(op, std::move(totals));
}

bool Warp::combine(const Op& op) {
  const Layout::Group group = grid_.layouts[op.attributes.layout].group_for(op.combiners[0]);
  const DType dtype = kernel_.dtype(op.result());
  const ir::Evaluator join = ir::evaluator(combiner_of(op.combiners[0]), dtype, dtype);
  Frame frame = frame_of(op);
  const Index size = frame.size();
  const Slot slot{op.attributes.buffer};
  const auto word = [&](Index i, int warp) {
    const int kinds = 32 / (group.high_lane / group.low_lane);
    const int kind = i.lane % group.low_lane + i.lane / group.high_lane * group.low_lane;
    return ((i.row + i.column) * role_warps() + warp) * kinds + kind;
  };
  if (!is_between_barriers_) {
    if (slot.buffer >= 0 && !meet(op, 0, role_warps())) return false;
    Tile parts = *at(op, op.operands[0], frame);
    for (int span = group.low_lane; span < group.high_lane; span *= 2) {
      parts = Tile::of(size, [&](Index i) {
        return join(parts[i], parts[{i.row, i.column, i.lane ^ span}], 0);
      });
    }
    if (slot.buffer < 0) {
      define(op, std::move(parts));
      return true;
    }
    SlotView view = block_.view(op, slot);
    for_each_index(size, [&](Index i) {
      if (i.lane % group.high_lane < group.low_lane) view.store(0, word(i, index_), parts[i]);
    });
    note(slot, std::move(view), by_threads(op, Access::Kind::write));
  }
  is_between_barriers_ = !meet(op, 0, role_warps());
  if (is_between_barriers_) return false;
  SlotView view = block_.view(op, slot);
  const int first = index_ - index_ / group.warp_stride % group.warps * group.warp_stride;
  define(op, Tile::of(size, [&](Index i) {
           std::uint64_t total = view.load(0, word(i, first)).bits;
           for (int w = 1; w < group.warps; ++w)
             total = join(total, view.load(0, word(i, first + w * group.warp_stride)).bits, 0);
           return total;
         }));
  note(slot, std::move(view), by_threads(op, Access::Kind::read));
  return true;
}

void Warp::shuffle(const Op& op) {
  const Layout& layout = grid_.layouts[op.attributes.layout];
  const auto column_slots = [&](Value tile) {
    return layout.column_slots(layout.orient(kernel_.shape(tile)));
  };
  // Between the kernel's rows and columns and the layout's, either way.
  const auto oriented = [&](Index i) {
    return layout.is_transposed ? Index{i.column, i.row, i.lane} : i;
  };
  Frame frame = frame_of(op);
  const SharedTile source = at(op, op.operands[0], frame);
  const SharedTile lanes = at(op, op.operands[1], frame);
  const SharedTile slots = at(op, op.operands[2], frame);
  const int columns = column_slots(op.operands[0]);
  define(
      op, Tile::of(frame.size() | Index{1, 1, 32}, [&](Index i) -> std::uint64_t {
        const int own = oriented(i).row * column_slots(op.result()) + oriented(i).column;
        for (const auto [slot, crosses_lanes] : grid_.shuffles[op.attributes.number].sources[own]) {
          if (slot != static_cast<int>((*slots)[i])) continue;
          const int lane = crosses_lanes ? static_cast<int>((*lanes)[i]) : i.lane;
          return (*source)[oriented({slot / columns, slot % columns, lane})];
        }
        return 0;
      }));
}

void Warp::vote(const Op& op) {
  Frame frame = frame_of(op);
  const Tile mask = both(frame.inside(grid_.extent_of(op), false), *at(op, op.operands[0], frame));
  set_scalar(op.result(), mask.is_uniform() ? mask.front() : 1);
}

}  // namespace kiln::codegen::cuda::interpreter
