// How a program's threads share its tiles. One layout serves a whole grid, so arithmetic between
// tiles never moves data; a transpose, or an operand of `dot`, goes through shared memory.
#pragma once

#include "ir/kernel.hpp"

namespace kiln::codegen::cuda::tiles {

inline int ceil_div(int count, int size) { return (count + size - 1) / size; }

/// `lanes` threads lie side by side along a row, each with `run` adjacent columns, and the pattern
/// repeats to the right and down. A tile of one row or one column is held by every thread that
/// meets it. The accumulator layout is the tensor cores': 4 lanes, a run of 2, and two rows 8 apart
/// in a band of 16 for each warp. A grid with no dot has the coalesced one, with rows in order.
struct Layout {
  int threads = 0;
  int lanes = 0;
  int run = 0;
  bool is_accumulator = false;

  [[nodiscard]] int warps() const { return threads / 32; }
  [[nodiscard]] int row_period() const { return is_accumulator ? 16 * warps() : threads / lanes; }
  [[nodiscard]] int column_period() const { return lanes * run; }

  /// A thread's share of a tile is an array of `row_slots` by `column_slots`.
  [[nodiscard]] int row_slots(ir::Shape shape) const {
    return shape.rows == 1 ? 1 : ceil_div(shape.rows, row_period()) * (is_accumulator ? 2 : 1);
  }
  [[nodiscard]] int column_slots(ir::Shape shape) const {
    return shape.columns == 1 ? 1 : ceil_div(shape.columns, column_period()) * run;
  }
  [[nodiscard]] int slots(ir::Shape shape) const { return row_slots(shape) * column_slots(shape); }
};

/// Throws CompileError for a dot that does not fit the tensor cores or the schedule.
Layout choose_layout(const ir::Kernel& kernel, const ir::Op& grid);

/// A tile in shared memory: see `swizzled` in device/tiles.cuh.
struct SharedTile {
  int rows = 0;
  int panels = 0;

  SharedTile(ir::Shape shape, DType dtype)
      : rows(ceil_div(shape.rows, 8) * 8),
        panels(ceil_div(shape.columns * static_cast<int>(size_of(dtype)), 128)) {}

  [[nodiscard]] int bytes() const { return rows * panels * 128; }
};

}  // namespace kiln::codegen::cuda::tiles
