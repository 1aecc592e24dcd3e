#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "ir/builder.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

bool is_index_tile(const Kernel& kernel, Value value) {
  return kernel.shape(value).is_tile() && is_integer(kernel.dtype(value));
}

/// What a block yields, as a tile and the scalars that the block adds to it or subtracts.
struct Shifted {
  Value base;
  std::vector<std::pair<Opcode, Value>> terms;

  Shifted(const Kernel& kernel, const Block& block, std::size_t i) : base(block.yields[i]) {
    for (const Op& op : std::views::reverse(block.ops)) {
      if ((op.code != Opcode::add && op.code != Opcode::subtract) || op.result() != base) continue;
      const std::size_t side = kernel.shape(op.operands[1]).is_tile() ? 0 : 1;
      if (kernel.shape(op.operands[side]).is_tile() || (side == 0 && op.code != Opcode::add)) break;
      terms.emplace_back(op.code, op.operands[side]);
      base = op.operands[1 - side];
    }
  }

  /// Makes the block yield the scalars' sum with `start` instead.
  void yield_offset(Kernel& kernel, Block& block, std::size_t i, Value start,
                    Location where) const {
    Builder builder(kernel, block.ops, where);
    for (const auto& [code, term] : terms) start = builder.apply(code, {start, term});
    block.yields[i] = start;
  }
};

/// Where a branch or a loop only adds scalars to a tile of indices, it passes on their sum instead.
/// Gives the operations that make the tiles again, after it.
std::vector<Op> pass_offsets(Kernel& kernel, Op& op, Builder& before) {
  std::vector<Op> tail;
  for (std::size_t i = 0; i < op.results.size(); ++i) {
    const Value tile = op.results[i];
    if (!is_index_tile(kernel, tile)) continue;
    const bool is_loop = op.code == Opcode::loop;
    const Shifted first(kernel, op.blocks.front(), i);
    const Shifted last(kernel, op.blocks.back(), i);
    if (first.base != (is_loop ? LoopView{op}.current(i) : last.base)) continue;
    const DType dtype = kernel.dtype(tile);
    const Value zero = before.integer(0, dtype);
    Value base = first.base;
    if (is_loop) {
      const LoopView loop{op};
      base = std::exchange(loop.initial(i), zero);
      loop.current(i) = kernel.new_value(dtype);
      loop.body().ops.insert(loop.body().ops.begin(), {.code = Opcode::add,
                                                       .operands = {base, loop.current(i)},
                                                       .results = {first.base},
                                                       .location = op.location});
      first.yield_offset(kernel, loop.body(), i, loop.current(i), op.location);
    } else {
      first.yield_offset(kernel, op.blocks[0], i, zero, op.location);
      last.yield_offset(kernel, op.blocks[1], i, zero, op.location);
    }
    op.results[i] = kernel.new_value(dtype);
    Builder(kernel, tail, op.location).add(Opcode::add, {base, op.results[i]}).results = {tile};
  }
  return tail;
}

/// An integer variable to which each iteration adds the same.
class Induction {
 public:
  Induction(Kernel& kernel, const Op& loop) : kernel_(kernel) {
    const Block& body = loop.blocks[0];
    varying_.insert(body.arguments.begin(), body.arguments.end());
    for (const Op& op : body.ops) {
      for (const Value result : op.results) definitions_[result] = &op;
      const auto varies = [&](Value value) { return varying_.contains(value); };
      if (!(is_pointwise(op.code) || is_tile_index(op.code)) ||
          std::ranges::any_of(op.operands, varies))
        varying_.insert(op.results.begin(), op.results.end());
    }
  }

  /// Whether `next` is `current` plus or minus values that the loop does not change.
  [[nodiscard]] bool holds(Value current, Value next) const {
    for (int steps = 0; next != current; ++steps) {
      const Op* op = definition(next);
      if (op == nullptr || steps > 8 || (op->code != Opcode::add && op->code != Opcode::subtract))
        return false;
      const bool is_first = !varying_.contains(op->operands[1]);
      if (!is_first && (op->code == Opcode::subtract || varying_.contains(op->operands[0])))
        return false;
      next = op->operands[is_first ? 0 : 1];
    }
    return true;
  }

  /// Works the step out before the loop.
  Value step(Value current, Value next, Builder& builder) {
    Value total = builder.integer(0, kernel_.dtype(current));
    while (next != current) {
      const Op& op = *definition(next);
      const bool is_first = !varying_.contains(op.operands[1]);
      total = builder.apply(op.code, {total, hoisted(op.operands[is_first ? 1 : 0], builder)});
      next = op.operands[is_first ? 0 : 1];
    }
    return total;
  }

 private:
  [[nodiscard]] const Op* definition(Value value) const {
    const auto found = definitions_.find(value);
    return found == definitions_.end() ? nullptr : found->second;
  }

  Value hoisted(Value value, Builder& builder) {
    const Op* op = definition(value);
    if (op == nullptr) return value;
    if (const auto known = copies_.find(value); known != copies_.end()) return known->second;
    Op copy = *op;
    for (Value& operand : copy.operands) operand = hoisted(operand, builder);
    copy.results = {kernel_.new_value_like(value)};
    return copies_[value] = (builder.add(copy.code) = copy).result();
  }

  Kernel& kernel_;
  std::unordered_map<Value, const Op*> definitions_;
  std::unordered_set<Value> varying_;
  std::unordered_map<Value, Value> copies_;
};

void solve_inductions(Kernel& kernel, Op& op, Builder& before) {
  const LoopView loop{op};
  Induction induction(kernel, op);
  std::vector<Op> head;
  Builder inside(kernel, head, op.location);
  for (std::size_t i = loop.variables(); i-- > 0;) {
    const DType dtype = kernel.dtype(op.results[i]);
    if (!is_integer(dtype) || !induction.holds(loop.current(i), loop.next(i))) continue;
    const Value step = induction.step(loop.current(i), loop.next(i), before);
    const auto define_at = [&](Value value, Value index, Builder& b) {
      const Value count =
          b.apply(Opcode::subtract, {b.cast(index, dtype), b.cast(loop.first(), dtype)});
      const Value moved = b.apply(Opcode::multiply, {count, step});
      b.add(Opcode::add, {loop.initial(i), moved}).results = {value};
    };
    define_at(loop.current(i), loop.index(), inside);
    define_at(op.results[i], before.apply(Opcode::max, {loop.first(), loop.end()}), before);
    drop_result(op, static_cast<std::ptrdiff_t>(i));
  }
  loop.body().ops.insert(loop.body().ops.begin(), head.begin(), head.end());
}

/// A branch that only chooses between tiles of indices becomes selects.
bool flatten_choice(Kernel& kernel, Op& branch, Builder& builder) {
  const auto is_index = [&](Value value) { return is_index_tile(kernel, value); };
  const auto is_costly = [&](const Op& op) {
    if (&op == &branch || is_tile_index(op.code)) return false;
    return !is_pointwise(op.code) ||
           (kernel.shape(op.result()).is_tile() && is_float(kernel.dtype(op.result())));
  };
  if (std::ranges::none_of(branch.results, is_index) || contains(branch, is_costly)) return false;
  for (Block& arm : branch.blocks) {
    for (Op& op : arm.ops) builder.add(op.code) = std::move(op);
  }
  for (std::size_t i = 0; i < branch.results.size(); ++i) {
    builder
        .add(Opcode::select,
             {branch.operands[0], branch.blocks[0].yields[i], branch.blocks[1].yields[i]})
        .results = {branch.results[i]};
  }
  return true;
}

}  // namespace

Kernel expose_indices(Kernel kernel) {
  for (Op& stage : kernel.body.ops) {
    if (stage.code != Opcode::grid) continue;
    rewrite(kernel, stage.blocks[0], [&](Op& op, Builder& builder) {
      if (op.blocks.empty()) return false;
      const std::vector<Op> tail = pass_offsets(kernel, op, builder);
      if (op.code == Opcode::loop) solve_inductions(kernel, op, builder);
      if (op.code == Opcode::loop || !flatten_choice(kernel, op, builder))
        builder.add(op.code) = std::move(op);
      for (const Op& sum : tail) builder.add(sum.code) = sum;
      return true;
    });
  }
  return kernel;
}

}  // namespace kiln::ir
