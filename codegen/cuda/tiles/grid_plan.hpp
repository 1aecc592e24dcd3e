// All that is decided about a grid before any of its code is written.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "codegen/cuda/tiles/layout.hpp"
#include "codegen/cuda/tiles/residence.hpp"
#include "ir/dependence.hpp"
#include "ir/program.hpp"

namespace kiln::codegen::cuda::tiles {

/// The shared memory that the tiles of one staged read pass through.
struct Ring {
  const ir::Op* read = nullptr;
  /// The loop that has the read directly in its body, if it loads ahead.
  const ir::Op* loop = nullptr;
  SharedTile tile;
  int depth = 1;
  int offset = 0;
  int barriers = 0;
  /// Whether the tile is loaded into registers once, and its slot freed at once.
  bool moves_to_registers = false;
  /// One row of 32-bit values, which the producer fetches for the threads. It is stored as it is.
  bool is_row = false;
  int bytes = tile.bytes();

  [[nodiscard]] bool is_gathered() const { return !is_row && read->box_rows < tile.rows; }
};

/// What one TMA instruction moves.
struct Box {
  const ir::Op* access = nullptr;
  int rows = 0;

  friend bool operator==(const Box&, const Box&) = default;
};

struct GridPlan {
  const ir::Kernel& kernel;
  const ir::Op& grid;
  ir::Dependences dependences;
  Residences residences;
  Layout layout;
  /// See find_late_joins.
  std::map<ir::Value, ir::Value> late_joins;
  /// Whether it has a producer, TMA and wgmma. Otherwise it is portable.
  bool is_hopper = false;
  /// Whether it has TMA, and room for the buffers that adding in bulk takes.
  bool may_add_in_bulk = false;

  std::vector<Ring> rings;
  /// The staged reads and atomic writes that go by TMA, each with a tensor map. A gathered read has
  /// a second, for tiles whose rows turn out to be adjacent.
  std::vector<Box> boxes;
  /// Where each dot's operands, each transpose, each reduction across warps and each atomic write
  /// by TMA has its buffer.
  std::map<std::pair<const ir::Op*, std::size_t>, int> buffers;
  /// A ring of program numbers, for a balanced schedule.
  int programs_offset = 0, programs_barriers = 0;
  int shared_bytes = 0;

  [[nodiscard]] const Ring& ring_of(ir::Value tile) const;
  [[nodiscard]] bool is_staged(const ir::Op& op) const;
  /// Whether `op` is a read that has a ring.
  [[nodiscard]] bool has_ring(const ir::Op& op) const;
  /// Whether `op` is an atomic write that each warp hands to TMA.
  [[nodiscard]] bool adds_in_bulk(const ir::Op& op) const;
  [[nodiscard]] bool is_persistent() const { return is_hopper && grid.schedule.persistent; }
  [[nodiscard]] bool is_balanced() const { return is_persistent() && grid.schedule.balanced; }
  /// Whether the left operand goes to the tensor cores from registers.
  [[nodiscard]] bool has_left_in_registers(const ir::Op& dot) const;
};

inline constexpr int program_ring_depth = 2;

/// Throws CompileError, at the source line, for a grid that the target cannot hold.
GridPlan plan_grid(const ir::Program& program, const ir::Stage& stage);

/// The values of a loop's body that cannot be worked out for a later round ahead of time.
std::set<ir::Value> bound_to_their_round(const GridPlan& plan, const ir::Op& loop);

}  // namespace kiln::codegen::cuda::tiles
