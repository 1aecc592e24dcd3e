// One warp of one role. Its files follow those of the printer, whose output it stands in for.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "codegen/cuda/interpreter/block.hpp"
#include "codegen/cuda/interpreter/tile.hpp"
#include "ir/interpreter/address_space.hpp"

namespace kiln::codegen::cuda::interpreter {

/// What the blocks of one launch share.
struct GridRun {
  const Grid& grid;
  const ir::interpreter::AddressSpace& memory;
  std::vector<const Op*> definitions;
  /// By parameter.
  std::vector<bool> is_written;
  std::vector<std::pair<Value, std::uint64_t>> inputs;
  std::uint32_t blocks = 0;
  /// The programs that the blocks of a balanced grid have taken, after their first.
  std::uint32_t counter = 0;
};

class Warp {
 public:
  /// `index` counts within the role. A block that is in no cluster is its own partner.
  Warp(GridRun& run, BlockState& block, BlockState& partner, RoleNumber role, int index);

  /// Runs one operation. Returns false if the warp has ended, or must wait.
  bool step();
  /// Reports a deadlock unless the warp has ended.
  void check_finished() const;
  [[nodiscard]] const Clock& clock() const { return clock_; }

 private:
  struct Mma {
    const Op* op = nullptr;
    Stamp stamp;
    bool has_landed = false;
    /// Unless a wait names the result, the compiler is free to read it before that wait.
    bool is_named = false;
  };
  /// What a value stands for. Loops and branches pass all of it on.
  struct Held {
    SharedTile tile;
    std::shared_ptr<Slot> slot;
    /// The asynchronous dot that makes `tile`.
    std::shared_ptr<Mma> mma;
  };
  struct PendingMma {
    std::shared_ptr<Mma> mma;
    std::vector<const Slot*> slots;
  };
  struct Position {
    const Op* owner = nullptr;
    const Block* block = nullptr;
    std::size_t next = 0;
  };
  struct Aside {
    Tile sum{0}, factors{0};
    int steps = 0;
  };

  // control.cpp
  void enter(const Op& op);
  void leave();
  void iterate(const Op& loop);
  void assign(const Op& op, std::span<const Value> targets, std::span<const Value> sources);
  void define(const Op& op, Value value, Held held);
  void define(const Op& op, Tile result);
  void set_scalar(Value value, std::uint64_t bits);
  /// A scalar on which the lanes must agree.
  [[nodiscard]] std::uint64_t scalar(const Op& user, Value value) const;
  /// Returns false if the warp must wait, and is then called again.
  bool attempt(const Op& op);
  void execute(const Op& op);
  [[nodiscard]] std::uint32_t program() const {
    return static_cast<std::uint32_t>(values_[program_].tile->front());
  }
  [[nodiscard]] int role_warps() const { return grid_.roles[role_].warps; }

  // synchronization.cpp
  bool meet(const Op& op, int barrier, int warps);
  void pass_turn(const Op& op);
  Slot next_slot(int buffer) { return {buffer, stages_[buffer]++}; }
  [[nodiscard]] Slot& slot_of(Value tile) const { return *values_[tile].slot; }
  [[nodiscard]] std::uint32_t phase_of(const Slot& slot) const;
  bool acquire(const Op& op, Slot& slot);
  bool wait(const Op& op, Slot& slot);
  void release(const Op& op, Slot& slot);
  /// Says that this warp's part of a ring's slot is full, once `fill` has landed.
  void publish(const Op& op, const Slot& slot, Stamp fill);
  [[nodiscard]] Clock clock_after(Stamp event) const;
  void wait_copies(const Op& op);
  bool send(const Op& op);
  bool receive(const Op& op);
  /// An access by the warp's threads, which is complete when the next operation starts.
  Access by_threads(const Op& op, Access::Kind kind);
  void note(const Slot& slot, SlotView view, const Access& access);

  // registers.cpp
  [[nodiscard]] Frame frame_of(const Op& op) const;
  SharedTile at(const Op& user, Value value, Frame& frame);
  Tile compute(const Op& op, Frame& frame);
  /// Which elements this warp writes, of those that several threads hold.
  [[nodiscard]] Tile owned(const Op& op, const Frame& frame) const;
  void reduce(const Op& op);
  bool combine(const Op& op);
  void shuffle(const Op& op);
  void vote(const Op& op);

  // tensors.cpp
  void check_pattern(const Op& op, const Frame& frame, const Tile& inside, const Tile& offsets,
                     const Tile& mask) const;
  Tile read(const Op& op, DType dtype, Frame& frame, const Tile& inside);
  void write(const Op& op, DType dtype, Frame& frame, const Tile& inside, const Tile& values);
  void store_global(const Access& access, std::uint64_t address, ir::Scalar value);

  // shared_memory.cpp
  /// A warp's share of work that is dealt out to all threads. It may have none.
  [[nodiscard]] std::optional<Frame> share_of(Shape extent) const;
  void store_shared(const Op& op);
  void load_shared(const Op& op);
  void gather(const Op& op);
  void clear(const Op& op);
  void copy(const Op& op);

  // tma.cpp
  std::vector<std::int64_t> corner_of(const Op& op, int row);
  void copy_by_tma(const Op& op);
  /// Fills the slot's rows from `first` up to `end`.
  SlotView copy_boxes(const Op& op, BlockState& target, int first, int end);
  void store_async(const Op& op);

  // dots.cpp
  class Factor;
  void dot(const Op& op);
  void mma_wait(const Op& op);
  void long_sum(const Op& op);

  GridRun& run_;
  const Grid& grid_;
  const ir::Kernel& kernel_;
  BlockState& block_;
  BlockState& partner_;
  RoleNumber role_;
  int index_;

  std::vector<Position> stack_;
  std::vector<Held> values_;
  Value program_ = no_value;
  std::map<int, Aside> asides_;

  Clock clock_;
  /// The timelines of its threads, its wgmma, its cp.async, and both ends of its TMA stores.
  std::size_t own_, dots_, copies_, store_reads_, store_writes_;
  /// How many slots it has taken of each buffer.
  std::vector<std::uint32_t> stages_;
  std::deque<PendingMma> pending_;
  /// The last copy of each group.
  std::vector<Stamp> copy_groups_;
  /// The barrier at which it waits.
  std::shared_ptr<const Meeting> meeting_;
  /// Whether it has passed the first barrier of a `combine`, and not yet the second.
  bool is_between_barriers_ = false;
};

}  // namespace kiln::codegen::cuda::interpreter
