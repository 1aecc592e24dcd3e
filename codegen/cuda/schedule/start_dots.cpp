#include <algorithm>
#include <deque>
#include <ranges>
#include <utility>

#include "codegen/cuda/schedule/accumulation.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

/// Rebuilds one block. Its dots stay pending past inner blocks that have none of their own.
class DotStarter {
 public:
  DotStarter(Grid& grid, Block& block)
      : grid_(grid), block_(block), builder_(grid.kernel, block.ops, grid.location) {}

  void run() {
    start_all();
    land(pending_.size());
  }

 private:
  struct Pending {
    Op start;
    /// The releases that must wait for it.
    std::vector<Op> releases;
  };

  void start_all() {
    std::vector<Op> old = std::exchange(block_.ops, {});
    for (Op& op : old) {
      if (op.code == Opcode::release && hold(op)) continue;
      // ptxas would move this wait up among the dots, so the store's own dot comes first.
      if (op.code == Opcode::wait_stores) land_inputs_of(*(&op + 1), false);
      const bool is_async = grid_.is_async_dot(op);
      const bool is_promoted = is_async && !grid_.can_overlap(op);
      if (is_promoted || (!op.blocks.empty() && contains(op, is_dot))) land(pending_.size());
      if (!is_async && reads_accumulator(op)) land(pending_.size());
      land_inputs_of(op, is_async);
      if (op.code == Opcode::mma_wait) continue;
      if (op.code == Opcode::loop && grid_.schedule.overlap && only_accumulates(grid_, op)) {
        chain(std::move(op));
        continue;
      }
      for (Block& inner : op.blocks) DotStarter(grid_, inner).run();
      if (is_async) {
        op.code = Opcode::mma_start;
        pending_.push_back({op});
      }
      block_.ops.push_back(std::move(op));
      if (is_promoted) land(pending_.size());
    }
  }

  /// Of the loop whose body this is. ptxas would add a wait of its own before such a read.
  [[nodiscard]] bool reads_accumulator(const Op& op) const {
    return std::ranges::any_of(accumulators_, [&](Value variable) { return uses(op, variable); });
  }

  [[nodiscard]] std::vector<Value> find_accumulators() const {
    std::vector<Value> found;
    for (const Op& op : block_.ops) {
      for (std::size_t i = 0; is_dot(op) && i + 1 < block_.arguments.size(); ++i) {
        if (block_.yields[i] == op.result()) found.push_back(block_.arguments[i + 1]);
      }
    }
    return found;
  }

  bool hold(const Op& release) {
    for (Pending& pending : std::views::reverse(pending_)) {
      if (!uses(pending.start, release.operands[0])) continue;
      pending.releases.push_back(release);
      return true;
    }
    return false;
  }

  /// A dot may add to one of its own shape that is still pending. ptxas serializes them if other
  /// work stands between the two.
  void land_inputs_of(const Op& op, bool is_async) {
    for (std::size_t count = pending_.size(); count > 0; --count) {
      const Op& start = pending_[count - 1].start;
      const bool is_chained = is_async && op.operands[2] == start.result() &&
                              grid_.dot_of(op).shape == grid_.dot_of(start).shape &&
                              is_only_use(start.result()) && is_right_behind(start);
      if (uses(op, start.result()) && !is_chained) return land(count);
    }
  }

  [[nodiscard]] bool is_right_behind(const Op& start) const {
    const auto is_work = [](const Op& op) {
      return op.attributes.layout >= 0 || !op.blocks.empty() || op.code == Opcode::mma_wait;
    };
    const auto last = std::find_if(block_.ops.rbegin(), block_.ops.rend(), [&](const Op& op) {
      return op.results == start.results || (is_work(op) && !is_dot(op));
    });
    return last->results == start.results;
  }

  [[nodiscard]] bool is_only_use(Value value) const {
    return value < uses_.size() && uses_[value] == 1;
  }

  /// Waits for the oldest `count` dots.
  void land(std::size_t count) {
    if (count == 0) return;
    Op wait{.code = Opcode::mma_wait,
            .location = pending_.front().start.location,
            .attributes = {.number = static_cast<int>(pending_.size() - count)}};
    std::vector<Op> releases;
    for (; count > 0; --count, pending_.pop_front()) {
      const Op& start = pending_.front().start;
      const auto adds_to_it = [&](const Pending& later) {
        return later.start.operands[2] == start.result();
      };
      if (std::ranges::none_of(pending_, adds_to_it)) wait.operands.push_back(start.result());
      if (grid_.storage(start.operands[0]) == Storage::packed)
        wait.operands.push_back(start.operands[0]);
      releases.insert(releases.end(), pending_.front().releases.begin(),
                      pending_.front().releases.end());
    }
    block_.ops.push_back(std::move(wait));
    block_.ops.insert(block_.ops.end(), releases.begin(), releases.end());
  }

  /// Each iteration's dots queue behind the last one's, whose slots it then releases.
  void chain(Op op) {
    ir::Kernel& kernel = grid_.kernel;
    const LoopView loop{op};
    DotStarter body(grid_, loop.body());
    body.start_all();
    body.builder_.add(Opcode::mma_wait).attributes.number = static_cast<int>(body.pending_.size());

    // Paths must not meet while a dot is pending, since ptxas copies registers where they do.
    Block taken;
    Builder in(kernel, taken.ops, op.location);
    const std::vector<Value> results = op.results;
    const std::vector<Value> initial(op.operands.begin() + 2, op.operands.end());
    if (!op.attributes.flag) {
      for (Value& result : op.results)
        taken.yields.push_back(result = kernel.new_value_like(result));
    }
    std::vector<Op> after{{.code = Opcode::mma_wait, .location = op.location}};
    Block earlier;
    for (const Pending& pending : body.pending_) {
      for (std::size_t i = 0; i < results.size(); ++i) {
        if (loop.next(i) == pending.start.result()) after[0].operands.push_back(op.results[i]);
      }
      for (Op release : pending.releases) {
        const Value slot = release.operands[0];
        const Op none{Opcode::next_stage, {in.integer(0, DType::u32)}};
        op.operands.push_back(
            add_tile(grid_, in, none, slot, Storage::shared, kernel.values[slot].home).result());
        loop.body().yields.push_back(slot);
        loop.body().arguments.push_back(release.operands[0] = kernel.new_value_like(slot));
        earlier.ops.push_back(release);
        op.results.push_back(release.operands[0] = kernel.new_value_like(slot));
        after.push_back(release);
      }
    }
    add_branch(body.builder_, body.builder_.apply(Opcode::not_equal, {loop.index(), loop.first()}),
               std::move(earlier));
    const bool is_guarded = !std::exchange(op.attributes.flag, true);
    const Value runs = builder_.apply(Opcode::less, {loop.first(), loop.end()});
    taken.ops.push_back(std::move(op));
    taken.ops.insert(taken.ops.end(), after.begin(), after.end());
    if (is_guarded)
      return add_branch(builder_, runs, std::move(taken), {.yields = initial}, results);
    block_.ops.insert(block_.ops.end(), taken.ops.begin(), taken.ops.end());
  }

  Grid& grid_;
  Block& block_;
  std::vector<int> uses_ = count_uses(grid_.kernel, block_);
  std::vector<Value> accumulators_ = find_accumulators();
  Builder builder_;
  std::deque<Pending> pending_;
};

}  // namespace

Grid start_dots(Grid grid) {
  DotStarter(grid, grid.program()).run();
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
