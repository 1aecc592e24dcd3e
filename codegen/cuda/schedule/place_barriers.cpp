#include <algorithm>
#include <set>
#include <utility>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

/// Buffers that a slower warp may still be reading.
using Unsettled = std::set<int>;

/// Adds each buffer that the block reads.
Unsettled with_reads_of(const Grid& grid, const Block& block, Unsettled unsettled) {
  walk(block, [&](const Op& op) {
    if (op.code == Opcode::release) unsettled.insert(grid.kernel.values[op.operands[0]].home);
    if (op.attributes.buffer >= 0) unsettled.insert(op.attributes.buffer);
  });
  return unsettled;
}

/// Rebuilds one block. A barrier serves every slot that has been filled, or read, before it.
class BarrierPlacer {
 public:
  BarrierPlacer(Grid& grid, Block& block, Unsettled unsettled)
      : grid_(grid), block_(block), unsettled_(std::move(unsettled)) {}

  /// Gives what is unsettled at the block's end.
  Unsettled run() {
    for (Op& op : std::exchange(block_.ops, {})) {
      Builder builder(grid_.kernel, block_.ops, op.location);
      if (!op.blocks.empty()) {
        visit_blocks(op);
      } else if (!place(op, builder)) {
        continue;
      }
      block_.ops.push_back(std::move(op));
    }
    return unsettled_;
  }

 private:
  void visit_blocks(Op& op) {
    const bool is_loop = op.code == Opcode::loop;
    Unsettled after = is_loop && !op.attributes.flag ? unsettled_ : Unsettled();
    for (Block& inner : op.blocks) {
      const Unsettled before = is_loop ? with_reads_of(grid_, inner, unsettled_) : unsettled_;
      after.merge(BarrierPlacer(grid_, inner, before).run());
    }
    unsettled_ = std::move(after);
  }

  /// Whether the operation stays.
  bool place(const Op& op, Builder& builder) {
    if (op.code == Opcode::barrier) {
      if (block_.ops.empty() || block_.ops.back().code != Opcode::barrier) add_barrier(builder);
      return false;
    }
    // A `combine` through a buffer has barriers of its own.
    if (op.code == Opcode::combine && op.attributes.buffer >= 0)
      unsettled_ = {op.attributes.buffer};
    if (op.operands.empty() || grid_.storage(op.operands.back()) != Storage::shared) return true;
    const Value slot = op.operands.back();
    const Buffer& buffer = grid_.buffer_of(slot);
    if (buffer.sync != Buffer::Sync::barrier) return true;
    // Reads of the memory that a slot reuses may stand between its acquire and its fill. The slots
    // that a loop fetches ahead are acquired all at once, before it.
    const bool fills = op.code == Opcode::copy || op.code == Opcode::store_shared;
    if (buffer.depth > 1 ? op.code == Opcode::acquire : fills) settle(buffer, builder);
    if (fills) filled_.insert(slot);
    if (op.code == Opcode::wait && filled_.contains(slot)) complete_fills(builder);
    if (op.code == Opcode::release) unsettled_.insert(grid_.kernel.values[slot].home);
    return op.code != Opcode::acquire && op.code != Opcode::wait;
  }

  void settle(const Buffer& buffer, Builder& builder) {
    const auto shares_memory = [&](int number) {
      const Buffer& other = grid_.buffers[number];
      return other.offset < buffer.offset + buffer.bytes() &&
             buffer.offset < other.offset + other.bytes();
    };
    if (std::ranges::any_of(unsettled_, shares_memory)) add_barrier(builder);
  }

  void add_barrier(Builder& builder) {
    builder.add(Opcode::barrier);
    unsettled_.clear();
  }

  void complete_fills(Builder& builder) {
    const auto any = [&](const auto& test) {
      return std::ranges::any_of(filled_, [&](Value slot) { return test(grid_.buffer_of(slot)); });
    };
    if (any([](const Buffer& buffer) { return buffer.fill == Buffer::Fill::vectors; })) {
      builder.add(Opcode::commit_copies);
      builder.add(Opcode::wait_copies);
    }
    if (any([](const Buffer& buffer) { return buffer.is_read_asynchronously; }))
      builder.add(Opcode::fence);
    add_barrier(builder);
    filled_.clear();
  }

  Grid& grid_;
  Block& block_;
  Unsettled unsettled_;
  /// The slots that no barrier has yet published.
  std::set<Value> filled_;
};

}  // namespace

Grid place_barriers(Grid grid) {
  Block& program = grid.program();
  const Unsettled earlier = grid.is_persistent() ? with_reads_of(grid, program, {}) : Unsettled();
  BarrierPlacer(grid, program, earlier).run();
  return grid;
}

}  // namespace kiln::codegen::cuda
