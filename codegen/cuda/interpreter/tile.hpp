// One warp's part of a tile: row slots by column slots in each lane.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "codegen/cuda/schedule/layout.hpp"
#include "ir/evaluate.hpp"

namespace kiln::codegen::cuda::interpreter {

/// Slots and a lane, or how many there are of each. Rows and columns are the kernel's, even in a
/// transposed layout.
struct Index {
  int row = 1, column = 1, lane = 1;

  Index operator|(Index other) const {
    return {std::max(row, other.row), std::max(column, other.column), std::max(lane, other.lane)};
  }
};

template <typename Visitor>
void for_each_index(Index size, const Visitor& visit) {
  for (int row = 0; row < size.row; ++row) {
    for (int column = 0; column < size.column; ++column) {
      for (int lane = 0; lane < size.lane; ++lane) visit(Index{row, column, lane});
    }
  }
}

/// Along an axis of size 1 it repeats, so a scalar on which the lanes agree is one word.
class Tile {
 public:
  explicit Tile(std::uint64_t bits, Index size = {})
      : size_(size),
        steps_{size.row > 1 ? size.column * size.lane : 0, size.column > 1 ? size.lane : 0,
               size.lane > 1 ? 1 : 0},
        bits_(static_cast<std::size_t>(size.row) * size.column * size.lane, bits) {}

  template <typename Function>
  static Tile of(Index size, const Function& function) {
    Tile tile(0, size);
    std::uint64_t* next = tile.bits_.data();
    for_each_index(size, [&](Index at) { *next++ = function(at); });
    return tile;
  }

  [[nodiscard]] Index size() const { return size_; }
  std::uint64_t operator[](Index at) const { return bits_[position(at)]; }
  std::uint64_t& operator[](Index at) { return bits_[position(at)]; }
  [[nodiscard]] std::uint64_t front() const { return bits_.front(); }
  [[nodiscard]] bool is_uniform() const {
    return std::ranges::all_of(bits_, [&](std::uint64_t bits) { return bits == front(); });
  }

 private:
  [[nodiscard]] int position(Index at) const {
    return at.row * steps_.row + at.column * steps_.column + at.lane * steps_.lane;
  }

  Index size_, steps_;
  std::vector<std::uint64_t> bits_;
};

using SharedTile = std::shared_ptr<const Tile>;

Tile apply(ir::Evaluator evaluate, const Tile& a, const Tile& b, const Tile& c);
Tile both(const Tile& a, const Tile& b);

/// The elements that a warp goes over for one operation.
struct Frame {
  /// Of each slot. Some may lie past the tile's edge.
  Tile rows{0}, columns{0};
  /// The rematerialized tiles that have been worked out here so far.
  std::unordered_map<ir::Value, SharedTile> known;

  static Frame in_layout(const Layout& layout, ir::Shape shape, int warp);
  /// Every `step`th row from `first` up to `end`, and the columns from `left` on, as one lane.
  static Frame of_rows(int first, int end, int step, int columns, int left = 0);

  [[nodiscard]] Index size() const { return rows.size() | columns.size(); }
  [[nodiscard]] int row(Index at) const { return static_cast<int>(rows[at]); }
  [[nodiscard]] int column(Index at) const { return static_cast<int>(columns[at]); }
  /// Which slots are in the tile. With `once`, that leaves out the copies of a row or a column.
  [[nodiscard]] Tile inside(ir::Shape shape, bool once) const;
};

}  // namespace kiln::codegen::cuda::interpreter
