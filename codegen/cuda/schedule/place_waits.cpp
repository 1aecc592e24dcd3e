#include <map>
#include <utility>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {
namespace {

using Fill = Buffer::Fill;

class WaitPlacer {
 public:
  WaitPlacer(Grid& grid, const std::vector<bool>& is_true, Block& block)
      : grid_(grid), is_true_(is_true), old_(std::exchange(block.ops, {})), block_(block) {}

  void run() {
    for (std::size_t i = 0; i < old_.size(); ++i) {
      if (old_[i].code == Opcode::copy || old_[i].code == Opcode::store_shared) plan_for(i);
    }
    for (std::size_t i = 0; i <= old_.size(); ++i) {
      for (const auto* added : {&releases_, &waits_}) {
        const auto found = added->find(i);
        if (found == added->end()) continue;
        block_.ops.insert(block_.ops.end(), found->second.begin(), found->second.end());
      }
      if (i < old_.size()) block_.ops.push_back(std::move(old_[i]));
    }
  }

 private:
  void plan_for(std::size_t position) {
    const Op& fill = old_[position];
    const Value slot = fill.operands.back();
    const Buffer& buffer = grid_.buffer_of(slot);
    if (buffer.sync == Buffer::Sync::warp) return;
    std::size_t first = old_.size();
    std::size_t last = position;
    bool is_read_by_threads = false;
    for (std::size_t i = position + 1; i < old_.size(); ++i) {
      if (!uses(old_[i], slot)) continue;
      first = std::min(first, i);
      last = i;
      is_read_by_threads |= contains(old_[i], [&](const Op& op) {
        return op.blocks.empty() && uses(op, slot) && !grid_.is_async_dot(op);
      });
    }
    const bool is_ring = buffer.sync == Buffer::Sync::ring;
    // With nothing in between, ptxas can put each load of a row beside its use.
    if (last == position || (is_ring && buffer.shape.rows == 1)) {
      first = position + 1;
      last = old_.size() - 1;
    }
    Builder before(grid_.kernel, waits_[first], fill.location);
    before.add(Opcode::wait, {slot});
    if (is_ring && buffer.fill != Fill::tma && buffer.is_read_asynchronously)
      before.add(Opcode::fence);
    if (buffer.fill == Fill::tma) clear_outside_mask(fill, before);
    Builder after(grid_.kernel, releases_[last + 1], fill.location);
    // TMA refills the slot through the async proxy, which a release does not order after those
    // reads.
    if (buffer.fill == Fill::tma && is_read_by_threads) after.add(Opcode::fence);
    after.add(Opcode::release, {slot});
  }

  /// TMA knows only the tensor's own bounds, so what a `where` leaves out is zeroed afterwards.
  void clear_outside_mask(const Op& copy, Builder& builder) {
    const ir::TileAccess access(copy);
    if (is_true_[access.where()]) return;
    Block edge;
    Builder inside(grid_.kernel, edge.ops, copy.location);
    inside.add(Opcode::clear, {access.where(), copy.operands.back()});
    inside.add(Opcode::fence);
    inside.add(Opcode::barrier);
    add_branch(builder, access.where_is_whole(), {}, std::move(edge));
  }

  Grid& grid_;
  const std::vector<bool>& is_true_;
  std::vector<Op> old_;
  Block& block_;
  /// What goes before each operation.
  std::map<std::size_t, std::vector<Op>> releases_, waits_;
};

}  // namespace

Grid place_waits(Grid grid) {
  std::vector<bool> is_true(grid.kernel.values.size());
  walk(grid.kernel.body, [&](const Op& op) {
    if (op.code == Opcode::constant) is_true[op.result()] = op.literal.bits != 0;
  });
  for_each_block(grid.program(), [&](Block& block) { WaitPlacer(grid, is_true, block).run(); });
  return grid;
}

}  // namespace kiln::codegen::cuda
