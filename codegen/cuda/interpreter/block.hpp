// All that the warps of one block share: memory, barriers, and the record of who touched what.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "codegen/cuda/interpreter/clock.hpp"
#include "codegen/cuda/schedule/editing.hpp"
#include "ir/interpreter/memory.hpp"

namespace kiln::codegen::cuda::interpreter {

using ir::interpreter::trap;

struct Access {
  enum class Kind : std::uint8_t { read, write, add };

  const Op* op = nullptr;
  Kind kind = Kind::read;
  Stamp stamp;
  /// By TMA or wgmma.
  bool uses_async_proxy = false;
};

/// One warp's name for a slot, and what that warp has done with it.
struct Slot {
  int buffer = 0;
  std::uint32_t stage = 0;
  bool is_acquired = false, is_awaited = false, is_released = false;
};

/// Reads and writes one slot for one operation, and notes which elements. It leaves out the
/// swizzle, which only permutes each row of a panel.
class SlotView {
 public:
  SlotView(const Op& op, const Buffer& buffer, std::uint32_t stage, std::byte* shared);

  [[nodiscard]] ir::Scalar load(int row, int column) {
    return ir::Scalar::load(buffer_->dtype, touch(row, column));
  }
  void store(int row, int column, std::uint64_t bits) {
    ir::Scalar{buffer_->dtype, bits}.store(touch(row, column));
  }

  /// Slots of different buffers conflict as soon as their ranges meet.
  [[nodiscard]] bool overlaps(const SlotView& other) const;

 private:
  std::byte* touch(int row, int column);

  const Op* op_;
  const Buffer* buffer_;
  int size_, rows_, bytes_;
  std::byte* start_;
  std::vector<std::uint64_t> touched_;
};

class MBarrier {
 public:
  explicit MBarrier(int arrivals = 1) : arrivals_(arrivals) {}

  /// `phase` is the one that the arrival is meant for, counted from 0. That phase then also waits
  /// for `deliveries` from another block, which may come first.
  void arrive(const Op& op, std::uint32_t phase, const Clock& clock, int deliveries = 0);
  void deliver(const Op& op, std::uint32_t phase, const Clock& clock);
  /// Whether so many phases are complete. If so, `clock` learns what their arrivals knew.
  bool try_wait(const Op& op, std::uint32_t phases, Clock& clock);
  [[nodiscard]] std::uint32_t completed() const { return completed_; }
  /// Whether a wait has followed every arrival.
  [[nodiscard]] bool is_drained() const { return arrived_ == 0 && awaited_ == completed_; }

 private:
  void advance(const Op& op, std::uint32_t phase, const Clock& clock);

  int arrivals_, arrived_ = 0, undelivered_ = 0;
  std::uint32_t completed_ = 0, awaited_ = 0;
  Clock arriving_, published_;
};

struct RingSlot {
  MBarrier full, empty;
  /// Of the TMA copies into it, from each block of the cluster.
  std::array<std::size_t, 2> timelines{};
};

/// One use of a named barrier.
struct Meeting {
  Clock clock;
  std::set<std::size_t> warps;
  bool is_over = false;
};

class BlockState {
 public:
  /// `times` has the latest time of each timeline of the cluster.
  BlockState(const Grid& grid, std::uint32_t number, std::vector<std::uint32_t>& times);

  [[nodiscard]] std::uint32_t number() const { return number_; }

  std::size_t new_timeline();
  Stamp tick(std::size_t timeline) { return {timeline, ++times_[timeline]}; }
  [[nodiscard]] Stamp latest(std::size_t timeline) const { return {timeline, times_[timeline]}; }

  SlotView view(const Op& op, const Slot& slot);
  /// These two report an earlier access that conflicts with this one, unless `clock` has seen it.
  void note_shared(const Slot& slot, SlotView view, const Access& access, const Clock& clock);
  /// Only races within a program are the schedule's to prevent.
  void note_global(std::uint32_t program, std::uint64_t address, std::uint64_t bits,
                   const Access& access, const Clock& clock);

  RingSlot& ring_slot(const Op& op, const Slot& slot);
  /// `warp` is the timeline of the one that arrives, and `warps` is how many must.
  std::shared_ptr<const Meeting> arrive(const Op& op, int barrier, std::size_t warps,
                                        std::size_t warp, const Clock& clock);

  /// Reports unless the group's warps agree on which MMA is their `number`th, counted from 1.
  void note_mma(const Op& op, int group, std::size_t number);

  /// `clock` has all that any warp saw before it ended.
  void check_finished(const Clock& clock) const;

 private:
  struct BufferState {
    /// The stage that each slot holds.
    std::vector<std::optional<std::uint32_t>> stages;
    std::vector<RingSlot> ring;
  };
  struct SharedAccess {
    Access access;
    Slot slot;
    SlotView view;
  };
  struct GlobalAccess {
    Access access;
    std::uint32_t program;
    std::uint64_t bits;
  };

  void note_contents(const Slot& slot, const Access& access);

  const Grid& grid_;
  std::uint32_t number_;
  std::vector<std::byte> shared_;
  std::vector<std::uint32_t>& times_;
  std::vector<BufferState> buffers_;
  std::array<std::shared_ptr<Meeting>, 16> meetings_;
  /// The MMAs that only some warps of a group have started so far, and how many those are.
  std::map<std::pair<int, std::size_t>, std::pair<const Op*, int>> partial_mmas_;
  /// An access stands for the earlier ones of its timeline, operation, kind and slot.
  std::vector<SharedAccess> shared_accesses_;
  std::unordered_map<std::uint64_t, std::vector<GlobalAccess>> global_accesses_;
};

}  // namespace kiln::codegen::cuda::interpreter
