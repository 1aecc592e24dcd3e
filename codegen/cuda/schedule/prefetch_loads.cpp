#include <algorithm>
#include <set>
#include <utility>

#include "codegen/cuda/schedule/iterations.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

class Prefetcher {
 public:
  explicit Prefetcher(Grid& grid)
      : grid_(grid),
        kernel_(grid.kernel),
        addressing_(grid),
        uses_(count_uses(kernel_, kernel_.body)) {}

  void run() {
    rewrite(kernel_, grid_.program(), [&](Op& op, Builder& builder) {
      const auto copies_ahead = [&](const Op& inner) { return is_ahead(inner, Opcode::copy); };
      if (op.code == Opcode::loop && std::ranges::any_of(op.blocks[0].ops, copies_ahead))
        prefetch(op, builder);
      return false;
    });
    rewrite(kernel_, grid_.program(), [&](Op& op, Builder& builder) {
      if (op.operands.empty() || !covered_.contains(op.operands[0])) return false;
      // The loop may not run.
      if (op.code == Opcode::release) builder.add(Opcode::wait_copies);
      if (op.code == Opcode::wait) builder.add(Opcode::commit_copies);
      return op.code == Opcode::wait;
    });
  }

 private:
  [[nodiscard]] bool is_ahead(const Op& op, Opcode code) const {
    if (op.code != code) return false;
    return grid_.buffer_of(code == Opcode::next_stage ? op.result() : op.operands.back()).depth > 1;
  }

  /// The copies of iteration `number`, counted from 0, if there is one.
  void add_copies(const Op& op, Value number, Value count, Builder& builder) {
    const LoopView loop{op};
    const std::unordered_set<Value> bound = bound_to_iteration(grid_, addressing_, op);
    Block copies;
    Builder in(kernel_, copies.ops, op.location);
    Cloner cloner(kernel_);
    const Value past = in.cast(number, kernel_.type(loop.index()));
    cloner.map(loop.index(), in.apply(Opcode::add, {loop.first(), past}));
    for (const Op& inner : loop.body().ops) {
      const bool is_stage = is_ahead(inner, Opcode::next_stage);
      if (!is_stage && !is_ahead(inner, Opcode::copy) &&
          (inner.results.empty() || bound.contains(inner.result()))) {
        continue;
      }
      copies.ops.push_back(cloner.clone(inner));
      if (is_stage) copies.ops.back().operands = {number};
    }
    add_branch(builder, builder.apply(Opcode::less, {number, count}), std::move(copies));
    builder.add(Opcode::commit_copies);
  }

  // A slot is refilled one barrier after its last reader.
  void prefetch(Op& op, Builder& b) {
    const LoopView loop{op};
    const int lead = grid_.budget.stages - 1;
    const DType counter = size_of(kernel_.dtype(loop.index())) == 8 ? DType::u64 : DType::u32;
    const auto since_first = [&](Value index, Builder& at) {
      return at.apply(Opcode::subtract, {at.cast(index, counter), at.cast(loop.first(), counter)});
    };
    const Value count = since_first(b.apply(Opcode::max, {loop.first(), loop.end()}), b);
    Block early{.arguments = {kernel_.new_value(counter, "stage")}};
    Builder in_early(kernel_, early.ops, op.location);
    add_copies(op, early.arguments[0], count, in_early);
    // The body may also acquire the slots of an inner loop, which has been through this already.
    std::set<Value> own;
    for (const Op& inner : loop.body().ops) {
      if (!is_ahead(inner, Opcode::copy)) continue;
      const Value model = inner.operands.back();
      own.insert(model);
      const Op stage{Opcode::next_stage, {b.integer(0, counter)}};
      const int buffer = kernel_.values[model].home;
      b.add(Opcode::acquire, {add_tile(grid_, b, stage, model, Storage::shared, buffer).result()});
    }
    const std::vector bounds{b.integer(0, counter), b.integer(lead, counter)};
    b.add(Opcode::loop, bounds).blocks.push_back(std::move(early));

    std::vector<Op> ops;
    Builder in(kernel_, ops, op.location);
    in.add(Opcode::wait_copies).attributes.number = lead - 1;
    if (contains(op, [&](const Op& inner) { return grid_.is_async_dot(inner); }))
      in.add(Opcode::fence);
    in.add(Opcode::barrier);
    const Value number = since_first(loop.index(), in);
    add_copies(op, in.apply(Opcode::add, {number, in.integer(lead, counter)}), count, in);
    for (Op& inner : loop.body().ops) {
      if ((is_ahead(inner, Opcode::acquire) && own.contains(inner.operands[0])) ||
          is_ahead(inner, Opcode::copy) || is_ahead(inner, Opcode::wait)) {
        continue;
      }
      if (is_ahead(inner, Opcode::next_stage)) inner.operands = {number};
      ops.push_back(std::move(inner));
    }
    loop.body().ops = std::move(ops);
    note_covered_tiles(op);
  }

  /// The loop's first wait also covers earlier tiles that nothing else reads.
  void note_covered_tiles(const Op& loop) {
    // Its acquire, its filling, its wait and its release.
    constexpr int own_uses = 4;
    for (const Value tile : captures_of(loop)) {
      if (grid_.storage(tile) != Storage::shared || tile >= uses_.size()) continue;
      int inside = 0;
      for_each_use(loop, [&](Value value) { inside += value == tile ? 1 : 0; });
      if (inside + own_uses == uses_[tile]) covered_.insert(tile);
    }
  }

  Grid& grid_;
  ir::Kernel& kernel_;
  Addressing addressing_;
  std::vector<int> uses_;
  std::set<Value> covered_;
};

}  // namespace

Grid prefetch_loads(Grid grid) {
  if (!grid.has_producer()) Prefetcher(grid).run();
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
