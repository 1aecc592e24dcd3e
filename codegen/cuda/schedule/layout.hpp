// How threads share a tile that is in registers.
#pragma once

#include <cstdint>
#include <string>

#include "codegen/multiples.hpp"
#include "ir/kernel.hpp"

namespace kiln::codegen::cuda {

/// A thread's share of a tile is an array of row slots by column slots, some of which may lie past
/// the tile's edge. A tile of one row or one column is held by every thread that meets it. If a
/// role has more threads than the layout, the others hold copies.
struct Layout {
  enum class Kind : std::uint8_t {
    /// `across` threads lie side by side along a row, each with `vector` adjacent columns, and that
    /// pattern repeats to the right and down.
    blocked,
    /// The tensor cores' accumulator. `across` warps each take an even share of the columns, and
    /// the others take bands of 16 rows in turn. A thread has two rows of a band, and two of every
    /// eight columns.
    mma,
  };

  /// The threads that hold parts of one row, or of one column.
  struct Group {
    /// Lanes that differ only in the bits from `low_lane` up to, but not including, `high_lane`.
    int low_lane = 1, high_lane = 1;
    int warp_stride = 1, warps = 1;
  };

  Kind kind = Kind::blocked;
  int threads = 32;
  int across = 1;
  int vector = 2;
  /// Whether all of that describes the tile's transpose.
  bool is_transposed = false;
  /// If positive, a warp of a blocked layout takes this many vectors for each lane before the next
  /// warp's columns begin. Its part of a row is then one run, with only two ends to align.
  int run = 0;

  [[nodiscard]] bool is_mma() const { return kind == Kind::mma; }
  /// The tile's shape as the layout sees it. The functions below take such a shape.
  [[nodiscard]] ir::Shape orient(ir::Shape shape) const {
    return is_transposed ? shape.transposed() : shape;
  }

  [[nodiscard]] int warps_down() const { return threads / 32 / across; }
  [[nodiscard]] int row_period() const { return is_mma() ? 16 * warps_down() : threads / across; }
  /// The columns of each warp of an mma layout.
  [[nodiscard]] int warp_columns(ir::Shape shape) const {
    return round_up(ceil_div(shape.columns, across), 8);
  }
  /// The shape that all slots cover.
  [[nodiscard]] ir::Shape padded(ir::Shape shape) const;
  [[nodiscard]] int row_slots(ir::Shape shape) const;
  [[nodiscard]] int column_slots(ir::Shape shape) const;
  [[nodiscard]] int slots(ir::Shape shape) const { return row_slots(shape) * column_slots(shape); }

  /// As `BlockedLayout`, `MmaLayout` and `RunLayout` in device/ have them.
  [[nodiscard]] int row(int thread, int slot) const;
  [[nodiscard]] int column(int thread, int slot, ir::Shape shape) const;

  /// Those that a row or a column reduction of the tile, as the kernel sees it, must combine.
  [[nodiscard]] Group group_for(ir::Opcode reduction) const;

  /// "mma, 8 x 1 warps"
  [[nodiscard]] std::string describe() const;

  friend bool operator==(const Layout&, const Layout&) = default;
};

/// The layout in which these threads load and store a tile fastest.
Layout blocked_layout(int threads, ir::Shape shape, int vector);

}  // namespace kiln::codegen::cuda
