#include "codegen/cuda/interpreter/block.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <utility>

namespace kiln::codegen::cuda::interpreter {
namespace {

constexpr std::string_view split_group = "only some warps of a group start this MMA";

std::string describe(const Access& access) {
  return fmt::format("the {} by '{}' at line {}",
                     access.kind == Access::Kind::read ? "read" : "write",
                     info(access.op->code).name, access.op->location.line);
}

[[noreturn]] void report_race(const std::string& name, const Access& earlier, const Access& later) {
  trap(*later.op, fmt::format("race on '{}': {} does not wait for {}", name, describe(later),
                              describe(earlier)));
}

}  // namespace

SlotView::SlotView(const Op& op, const Buffer& buffer, std::uint32_t stage, std::byte* shared)
    : op_(&op),
      buffer_(&buffer),
      size_(static_cast<int>(size_of(buffer.dtype))),
      rows_(buffer.fill == Buffer::Fill::words ? 1 : buffer.rows()),
      bytes_(buffer.slot_bytes()),
      start_(shared + buffer.offset + std::size_t{stage % buffer.depth} * bytes_),
      touched_(ceil_div(bytes_, 64)) {}

std::byte* SlotView::touch(int row, int column) {
  const int byte = column * size_;
  const int offset = rows_ == 1 ? byte : (byte / 128 * rows_ + row) * 128 + byte % 128;
  if (offset >= bytes_ || (rows_ > 1 && row >= rows_)) {
    trap(*op_, fmt::format("'{}' touches [{}, {}], which is outside a slot of '{}'",
                           info(op_->code).name, row, column, buffer_->name));
  }
  touched_[offset / 64] |= std::uint64_t{1} << offset % 64;
  return start_ + offset;
}

bool SlotView::overlaps(const SlotView& other) const {
  if (start_ >= other.start_ + other.bytes_ || other.start_ >= start_ + bytes_) return false;
  if (buffer_ != other.buffer_) return true;
  for (std::size_t i = 0; i < touched_.size(); ++i) {
    if ((touched_[i] & other.touched_[i]) != 0) return true;
  }
  return false;
}

void MBarrier::arrive(const Op& op, std::uint32_t phase, const Clock& clock, int deliveries) {
  ++arrived_;
  undelivered_ += deliveries;
  advance(op, phase, clock);
}

void MBarrier::deliver(const Op& op, std::uint32_t phase, const Clock& clock) {
  --undelivered_;
  advance(op, phase, clock);
}

void MBarrier::advance(const Op& op, std::uint32_t phase, const Clock& clock) {
  if (phase != completed_) {
    trap(op, fmt::format("'{}' arrives for phase {} of an mbarrier that is in phase {}",
                         info(op.code).name, phase, completed_));
  }
  arriving_.join(clock);
  if (arrived_ < arrivals_ || undelivered_ != 0) return;
  arrived_ = 0;
  ++completed_;
  published_ = arriving_;
}

bool MBarrier::try_wait(const Op& op, std::uint32_t phases, Clock& clock) {
  // The hardware compares only parities.
  if (phases % 2 != completed_ % 2) return false;
  if (phases != completed_) {
    trap(op, fmt::format("'{}' needs {} phases of an mbarrier, but passes after {}",
                         info(op.code).name, phases, completed_));
  }
  awaited_ = phases;
  clock.join(published_);
  return true;
}

BlockState::BlockState(const Grid& grid, std::uint32_t number, std::vector<std::uint32_t>& times)
    : grid_(grid), number_(number), shared_(grid.shared_bytes, std::byte{0xff}), times_(times) {
  for (const Buffer& buffer : grid.buffers) {
    BufferState& state = buffers_.emplace_back();
    state.stages.resize(buffer.depth);
    for (int i = 0; buffer.sync == Buffer::Sync::ring && i < buffer.depth; ++i) {
      state.ring.push_back({MBarrier(buffer.has_one_writer() ? 1 : grid.roles[buffer.filler].warps),
                            MBarrier(grid.readers_of(buffer)),
                            {}});
      for (int sender = 0; buffer.fill == Buffer::Fill::tma && sender < grid.cluster; ++sender)
        state.ring.back().timelines.at(sender) = new_timeline();
    }
  }
}

std::size_t BlockState::new_timeline() {
  times_.push_back(0);
  return times_.size() - 1;
}

SlotView BlockState::view(const Op& op, const Slot& slot) {
  const Buffer& buffer = grid_.buffers[slot.buffer];
  if (buffer.depth == 0 || buffer.offset + buffer.bytes() > grid_.shared_bytes)
    trap(op, fmt::format("'{}' has no room in shared memory", buffer.name));
  return {op, buffer, slot.stage, shared_.data()};
}

void BlockState::note_shared(const Slot& slot, SlotView view, const Access& access,
                             const Clock& clock) {
  const Buffer& buffer = grid_.buffers[slot.buffer];
  SharedAccess* same = nullptr;
  for (SharedAccess& each : shared_accesses_) {
    const Access& earlier = each.access;
    if (earlier.op == access.op && earlier.stamp.timeline == access.stamp.timeline &&
        earlier.kind == access.kind &&
        each.slot.stage % buffer.depth == slot.stage % buffer.depth) {
      same = &each;
    }
    if (earlier.kind == Access::Kind::read && access.kind == Access::Kind::read) continue;
    const bool needs_fence = access.uses_async_proxy && !earlier.uses_async_proxy;
    if (needs_fence ? clock.has_fenced(earlier.stamp) : clock.has_seen(earlier.stamp)) continue;
    if (!view.overlaps(each.view)) continue;
    if (!clock.has_seen(earlier.stamp)) report_race(buffer.name, earlier, access);
    trap(*access.op, fmt::format("no proxy fence on '{}' between {} and {}", buffer.name,
                                 describe(earlier), describe(access)));
  }
  note_contents(slot, access);
  SharedAccess made{access, slot, std::move(view)};
  if (same != nullptr) {
    *same = std::move(made);
  } else {
    shared_accesses_.push_back(std::move(made));
  }
}

void BlockState::note_contents(const Slot& slot, const Access& access) {
  const Buffer& buffer = grid_.buffers[slot.buffer];
  // Its warps may be at different stages.
  if (buffer.sync == Buffer::Sync::warp) return;
  const auto index = static_cast<int>(slot.stage % buffer.depth);
  if (access.kind == Access::Kind::read) {
    if (buffers_[slot.buffer].stages[index] == slot.stage) return;
    trap(*access.op, fmt::format("race on '{}': {} finds a slot that has not been filled, or has "
                                 "been reused",
                                 buffer.name, describe(access)));
  }
  const int start = buffer.offset + index * buffer.slot_bytes();
  for (std::size_t b = 0; b < buffers_.size(); ++b) {
    const Buffer& other = grid_.buffers[b];
    for (int i = 0; i < other.depth; ++i) {
      const int begin = other.offset + i * other.slot_bytes();
      if (begin < start + buffer.slot_bytes() && start < begin + other.slot_bytes())
        buffers_[b].stages[i].reset();
    }
  }
  buffers_[slot.buffer].stages[index] = slot.stage;
}

void BlockState::note_global(std::uint32_t program, std::uint64_t address, std::uint64_t bits,
                             const Access& access, const Clock& clock) {
  std::vector<GlobalAccess>& all = global_accesses_[address];
  for (const GlobalAccess& earlier : all) {
    const bool commutes = earlier.access.kind == access.kind &&
                          (access.kind != Access::Kind::write || earlier.bits == bits);
    if (earlier.program == program && !commutes && !clock.has_seen(earlier.access.stamp))
      report_race(grid_.kernel.parameters[access.op->parameter].name, earlier.access, access);
  }
  std::erase_if(all, [&](const GlobalAccess& earlier) {
    return earlier.access.stamp.timeline == access.stamp.timeline &&
           earlier.access.kind == access.kind;
  });
  all.push_back({access, program, bits});
}

RingSlot& BlockState::ring_slot(const Op& op, const Slot& slot) {
  std::vector<RingSlot>& ring = buffers_[slot.buffer].ring;
  if (ring.empty()) {
    trap(op, fmt::format("'{}' needs a ring, which '{}' is not", info(op.code).name,
                         grid_.buffers[slot.buffer].name));
  }
  return ring[slot.stage % ring.size()];
}

std::shared_ptr<const Meeting> BlockState::arrive(const Op& op, int barrier, std::size_t warps,
                                                  std::size_t warp, const Clock& clock) {
  std::shared_ptr<Meeting>& meeting = meetings_.at(barrier);
  if (meeting == nullptr || meeting->is_over) meeting = std::make_shared<Meeting>();
  if (!meeting->warps.insert(warp).second)
    trap(op, fmt::format("a warp arrives at barrier {} twice before it has opened", barrier));
  meeting->clock.join(clock);
  meeting->is_over = meeting->warps.size() == warps;
  return meeting;
}

void BlockState::note_mma(const Op& op, int group, std::size_t number) {
  auto& [first, warps] = partial_mmas_.try_emplace({group, number}, &op, 0).first->second;
  if (first != &op) trap(op, split_group);
  if (++warps == 4) partial_mmas_.erase({group, number});
}

void BlockState::check_finished(const Clock& clock) const {
  if (!partial_mmas_.empty()) trap(*partial_mmas_.begin()->second.first, split_group);
  for (const SharedAccess& each : shared_accesses_) {
    if (!clock.has_seen(each.access.stamp)) {
      trap(*each.access.op,
           fmt::format("{} is still pending when its block ends", describe(each.access)));
    }
    const Buffer& buffer = grid_.buffers[each.slot.buffer];
    for (const RingSlot& slot : buffers_[each.slot.buffer].ring) {
      if (slot.full.completed() != slot.empty.completed())
        trap(*each.access.op, fmt::format("a slot of '{}' is never released", buffer.name));
      if (buffer.is_shared_by_cluster && !slot.empty.is_drained()) {
        trap(*each.access.op, fmt::format("a block may end before the other block of its cluster "
                                          "has released its slot of '{}'",
                                          buffer.name));
      }
    }
  }
}

}  // namespace kiln::codegen::cuda::interpreter
