#include "codegen/cuda/interpreter/tile.hpp"

namespace kiln::codegen::cuda::interpreter {

Tile apply(ir::Evaluator evaluate, const Tile& a, const Tile& b, const Tile& c) {
  return Tile::of(a.size() | b.size() | c.size(),
                  [&](Index at) { return evaluate(a[at], b[at], c[at]); });
}

Tile both(const Tile& a, const Tile& b) {
  return Tile::of(a.size() | b.size(), [&](Index at) { return a[at] & b[at]; });
}

Frame Frame::in_layout(const Layout& layout, ir::Shape shape, int warp) {
  const ir::Shape own = layout.orient(shape);
  const auto along = [&](bool is_own_row, bool is_row) {
    const int slots = is_own_row ? layout.row_slots(own) : layout.column_slots(own);
    return Tile::of({is_row ? slots : 1, is_row ? 1 : slots, 32}, [&](Index at) {
      const int thread = 32 * warp + at.lane;
      const int slot = at.row + at.column;
      return is_own_row ? layout.row(thread, slot) : layout.column(thread, slot, own);
    });
  };
  return {along(!layout.is_transposed, true), along(layout.is_transposed, false)};
}

Frame Frame::of_rows(int first, int end, int step, int columns, int left) {
  return {Tile::of({.row = ceil_div(end - first, step)},
                   [&](Index at) { return first + at.row * step; }),
          Tile::of({.column = columns}, [&](Index at) { return left + at.column; })};
}

Tile Frame::inside(ir::Shape shape, bool once) const {
  const auto below = [&](const Tile& indices, int size) {
    return Tile::of(indices.size(), [&](Index at) {
      return (size == 1 && !once) || static_cast<int>(indices[at]) < size ? 1 : 0;
    });
  };
  return both(below(rows, shape.rows), below(columns, shape.columns));
}

}  // namespace kiln::codegen::cuda::interpreter
