// Works out the elements of tiles, a vector at a time.
#pragma once

#include <cstdint>
#include <map>
#include <tuple>

#include "codegen/cpu/tiles/context.hpp"

namespace kiln::codegen::cpu {

/// One element of a tile, or a vector of them that starts there.
struct Position {
  /// Only a tile of one column is taken `down`.
  enum class Direction : std::uint8_t { none, across, down };

  Operand row = integer(0), column = integer(0);
  Direction direction = Direction::none;
  /// How many lanes lie inside the tile.
  int live = 1;
};

/// Remembers what it has worked out, so it serves one stretch of straight code.
class Elements {
 public:
  /// With `is_whole`, the masks of reads and writes are known to hold.
  Elements(TileContext& context, bool is_whole) : context_(context), is_whole_(is_whole) {}

  /// A scalar if the lanes are all alike. Those beyond `live` hold anything.
  Operand at(ir::Value value, Position position);
  /// With as many lanes as the position has.
  Operand spread(ir::Value value, const Position& position);
  /// For a deferred tile, or for one that is about to be stored.
  Operand compute(const ir::Op& op, const Position& position);
  void write(const ir::Op& op, const Position& position);
  /// An atomic write of a single element, under its mask. `old`, unless null, gets what was there.
  void update(const ir::Op& op, const Position& position, const Buffer* old);

  [[nodiscard]] int lanes_at(const Position& position) const {
    return position.direction == Position::Direction::none ? 0 : context_.lanes;
  }
  /// Nothing if all lanes are live.
  [[nodiscard]] Mask live_lanes(const Position& position) const;

 private:
  struct Address {
    std::string pointer;
    /// Whether it is a vector of pointers.
    bool is_scattered = false;
    Mask mask;
  };

  Address address(const ir::Op& access, DType dtype, const Position& position);
  Operand index(const Operand& first, const Position& position);

  TileContext& context_;
  Function& f_ = context_.f;
  bool is_whole_;
  std::map<std::tuple<ir::Value, std::string, std::string, Position::Direction, int>, Operand>
      known_;
};

}  // namespace kiln::codegen::cpu
