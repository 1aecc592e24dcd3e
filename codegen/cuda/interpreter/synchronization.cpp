// Barriers, and the life of a ring's slots.
#include <fmt/format.h>

#include <algorithm>

#include "codegen/cuda/interpreter/warp.hpp"

namespace kiln::codegen::cuda::interpreter {

bool Warp::meet(const Op& op, int barrier, int warps) {
  if (meeting_ == nullptr) meeting_ = block_.arrive(op, barrier, warps, own_, clock_);
  if (!meeting_->is_over) return false;
  clock_.join(std::exchange(meeting_, nullptr)->clock);
  return true;
}

void Warp::pass_turn(const Op& op) {
  const int next = (index_ / 4 + 1) % grid_.groups();
  if (!op.attributes.flag || next == 0) block_.arrive(op, 1 + next, 8, own_, clock_);
}

std::uint32_t Warp::phase_of(const Slot& slot) const {
  return slot.stage / grid_.buffers[slot.buffer].depth;
}

bool Warp::acquire(const Op& op, Slot& slot) {
  return slot.is_acquired = block_.ring_slot(op, slot).empty.try_wait(op, phase_of(slot), clock_);
}

bool Warp::wait(const Op& op, Slot& slot) {
  return slot.is_awaited = block_.ring_slot(op, slot).full.try_wait(op, phase_of(slot) + 1, clock_);
}

void Warp::release(const Op& op, Slot& slot) {
  const Buffer& buffer = grid_.buffers[slot.buffer];
  const auto refuse = [&](std::string_view when) {
    trap(op, fmt::format("a slot of '{}' is released {}", buffer.name, when));
  };
  if (std::exchange(slot.is_released, true)) refuse("twice");
  for (const PendingMma& pending : pending_) {
    if (std::ranges::count(pending.slots, &slot) > 0) refuse("while a pending MMA reads it");
  }
  if (buffer.sync != Buffer::Sync::ring) return;
  if (!slot.is_awaited) refuse("before its wait");
  block_.ring_slot(op, slot).empty.arrive(op, phase_of(slot), clock_);
  if (buffer.is_shared_by_cluster)
    partner_.ring_slot(op, slot).empty.arrive(op, phase_of(slot), clock_);
}

Clock Warp::clock_after(Stamp event) const {
  Clock later = clock_;
  later.see(event);
  return later;
}

void Warp::publish(const Op& op, const Slot& slot, Stamp fill) {
  const bool is_multicast = op.code == Opcode::copy && op.attributes.flag;
  block_.ring_slot(op, slot).full.arrive(op, phase_of(slot), clock_after(fill),
                                         is_multicast ? 1 : 0);
}

void Warp::wait_copies(const Op& op) {
  const auto complete = std::ssize(copy_groups_) - op.attributes.number;
  if (complete > 0) clock_.see(copy_groups_[complete - 1]);
}

bool Warp::send(const Op& op) {
  Slot slot{op.attributes.buffer, stages_[op.attributes.buffer]};
  if (index_ == 0) {
    if (!acquire(op, slot)) return false;
    const bool is_program = op.code == Opcode::next_program;
    if (is_program) set_scalar(program_, run_.blocks + run_.counter++);
    SlotView view = block_.view(op, slot);
    view.store(0, 0, scalar(op, is_program ? program_ : op.operands[0]));
    const Access access = by_threads(op, Access::Kind::write);
    note(slot, std::move(view), access);
    publish(op, slot, access.stamp);
  }
  next_slot(slot.buffer);
  return true;
}

bool Warp::receive(const Op& op) {
  Slot slot{op.attributes.buffer, stages_[op.attributes.buffer]};
  if (!wait(op, slot)) return false;
  SlotView view = block_.view(op, slot);
  set_scalar(op.results.empty() ? program_ : op.result(), view.load(0, 0).bits);
  note(slot, std::move(view), by_threads(op, Access::Kind::read));
  release(op, slot);
  next_slot(slot.buffer);
  return true;
}

Access Warp::by_threads(const Op& op, Access::Kind kind) {
  const Stamp stamp = block_.tick(own_);
  clock_.see(stamp);
  return {&op, kind, stamp};
}

void Warp::note(const Slot& slot, SlotView view, const Access& access) {
  const Buffer& buffer = grid_.buffers[slot.buffer];
  const auto refuse = [&](std::string_view when) {
    trap(*access.op,
         fmt::format("'{}' {} a slot of '{}' {}", info(access.op->code).name,
                     access.kind == Access::Kind::read ? "reads" : "writes", buffer.name, when));
  };
  if (slot.is_released) refuse("after its release");
  // TMA and wgmma swizzle by the bits of the address.
  if (access.uses_async_proxy &&
      (buffer.offset % 1024 != 0 || buffer.rows() % 8 != 0 || buffer.swizzle_rows != 1)) {
    refuse("that is not swizzled in whole groups of 8 rows");
  }
  if (buffer.sync == Buffer::Sync::ring) {
    if (role_ == buffer.filler && !slot.is_acquired) refuse("before it has been acquired");
    if (role_ != buffer.filler && !slot.is_awaited) refuse("before its wait");
  }
  block_.note_shared(slot, std::move(view), access, clock_);
}

}  // namespace kiln::codegen::cuda::interpreter
