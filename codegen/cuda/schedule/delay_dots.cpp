#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "codegen/cuda/schedule/accumulation.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

//   for j { first(j); middle(j); last(j) }
// becomes
//   first(0); middle(0); for j from 1 { first(j); last(j - 1); middle(j) }; last(n - 1)
//
// `last` is a dot that adds to a variable. If its sums are short, promote_sums may have left it to
// start from zero, with an `fma` behind it that scales the variable and adds the product.
class LoopRotation {
 public:
  LoopRotation(Grid& grid, Op& op)
      : grid_(grid), kernel_(grid.kernel), loop_{op}, ops_(op.blocks[0].ops) {}

  /// Whether it has several asynchronous dots, which do more than accumulate.
  [[nodiscard]] bool is_wanted() const {
    int count = 0;
    bool is_innermost = true;
    bool has_promoted_dot = false;
    walk(loop_.body(), [&](const Op& op) {
      if (grid_.is_async_dot(op)) ++count;
      has_promoted_dot |= is_dot(op) && grid_.dot_of(op).is_promoted;
      is_innermost &= op.code != Opcode::loop || !contains(op, is_dot);
    });
    return count > 1 && is_innermost && !has_promoted_dot && !only_accumulates(grid_, loop_.op);
  }

  /// Whether the loop can be rotated. It remarks on what the author could change.
  bool prepare() {
    const auto refuse = [&](std::string_view cause, const char* way_out) {
      grid_.remark(loop_.op.location,
                   fmt::format("this loop's dots do not overlap its arithmetic: {}", cause),
                   way_out);
      return false;
    };
    std::vector<std::size_t> dots;
    for (std::size_t i = 0; i < ops_.size(); ++i) {
      if (!contains(ops_[i], is_dot)) continue;
      if (!is_dot(ops_[i]))
        return refuse("a 'dot' stands under an 'if'",
                      "narrow the loop's bounds instead, if they can say the same");
      if (!grid_.is_async_dot(ops_[i])) return false;
      dots.push_back(i);
    }
    opening_ = first_ = dots.front();
    last_ = dots.back();
    for (const std::size_t i : dots) {
      if (i != last_ && ops_[i].operands[2] == ops_[first_].result()) first_ = i;
    }
    const std::vector<Value>& yields = loop_.body().yields;
    addition_ = find_addition();
    const Value sum = ops_[addition_].result();
    const auto reaches_end = std::ranges::count(yields, sum);
    if (reaches_end == 0 && is_variable(addend())) {
      return refuse("the last one's result is needed in the same iteration",
                    "scale the accumulator before that 'dot', and not after it");
    }
    variable_ = std::ranges::find(yields, sum) - yields.begin();
    if (reaches_end != 1 || !grid_.is_in_registers(addend()) ||
        kernel_.shape(addend()) != kernel_.shape(sum) ||
        is_used(loop_.current(variable_), 0, first_ + 1) ||
        !trace_accumulation(loop_.op, variable_) ||
        (addition_ != last_ && addend() != loop_.current(variable_))) {
      return false;
    }
    late_ = {last_, addition_};
    return can_carry(ops_[last_].operands[0]) && can_carry(ops_[last_].operands[1]) &&
           (addition_ == last_ ||
            (can_carry(ops_[last_].operands[2]) && can_carry(ops_[addition_].operands[1])));
  }

  void rotate(Builder& builder, bool takes_turns) {
    Op& op = loop_.op;
    Block taken;
    Builder in(kernel_, taken.ops, op.location);

    Cloner head(kernel_);
    head.map(loop_.index(), loop_.first());
    for (std::size_t i = 0; i < loop_.variables(); ++i)
      head.map(loop_.current(i), loop_.initial(i));
    for (std::size_t i = 0; i < ops_.size(); ++i) {
      if (!late_.contains(i)) taken.ops.push_back(head.clone(ops_[i]));
    }
    const Value second =
        in.apply(Opcode::add, {loop_.first(), in.integer(1, kernel_.dtype(loop_.index()))});
    Op steady{.code = Opcode::loop, .operands = {second, loop_.end()}, .location = op.location};
    for (const Value value : passed_on()) {
      steady.operands.push_back(head[value]);
      steady.results.push_back(kernel_.new_value_like(value));
    }
    steady.blocks.push_back(steady_body(takes_turns));
    taken.yields.assign(steady.results.data(), steady.results.data() + loop_.variables());
    const std::vector<Value> results = steady.results;
    taken.ops.push_back(std::move(steady));
    Cloner late = start_late(results, taken.ops, false);
    taken.yields[variable_] = finish_late(late, taken.ops);

    if (!op.attributes.flag) {
      Block skipped{.yields = {op.operands.begin() + 2, op.operands.end()}};
      const Value runs = builder.apply(Opcode::less, {loop_.first(), loop_.end()});
      return add_branch(builder, runs, std::move(taken), std::move(skipped), op.results);
    }
    for (Op& inner : taken.ops) builder.add(inner.code) = std::move(inner);
    for (std::size_t i = 0; i < op.results.size(); ++i) renamed_[op.results[i]] = taken.yields[i];
  }

  /// The results of a loop that needed no branch round it.
  [[nodiscard]] const Replacements& renamed() const { return renamed_; }

 private:
  [[nodiscard]] bool is_used(Value value, std::size_t from, std::size_t to) const {
    return std::any_of(ops_.data() + from, ops_.data() + to,
                       [&](const Op& op) { return uses(op, value); });
  }

  [[nodiscard]] bool is_variable(Value value) const {
    return std::ranges::count(loop_.body().arguments, value) > 0;
  }

  /// The position of the `fma` that takes in the last dot's short sum, or else of that dot.
  [[nodiscard]] std::size_t find_addition() const {
    if (grid_.dot_of(ops_[last_]).instruction->most_terms == 0) return last_;
    const Value product = ops_[last_].result();
    for (std::size_t i = last_ + 1; i < ops_.size(); ++i) {
      if (!uses(ops_[i], product)) continue;
      const std::vector<Value>& operands = ops_[i].operands;
      const bool adds = ops_[i].code == Opcode::fma && is_variable(operands[0]) &&
                        operands[1] != product && !is_used(product, i + 1, ops_.size()) &&
                        std::ranges::count(loop_.body().yields, product) == 0;
      return adds ? i : last_;
    }
    return last_;
  }

  /// The variable as the late operations find it.
  [[nodiscard]] Value addend() const {
    return ops_[addition_].operands[addition_ == last_ ? 2 : 0];
  }

  /// Whether the factor can stay where it is until the next iteration has begun.
  bool can_carry(Value factor) {
    const auto defines = [&](const Op& op) { return std::ranges::count(op.results, factor) > 0; };
    if (std::ranges::none_of(ops_, defines) || std::ranges::count(carried_, factor) > 0)
      return true;
    carried_.push_back(factor);
    if (grid_.storage(factor) != Storage::shared) return true;
    const Buffer& buffer = grid_.buffer_of(factor);
    if (buffer.sync != Buffer::Sync::ring || buffer.depth < 2) return false;
    for (std::size_t i = last_ + 1; i < ops_.size(); ++i) {
      if (!uses(ops_[i], factor)) continue;
      if (ops_[i].code != Opcode::release) return false;
      late_.insert(i);
    }
    return true;
  }

  /// The variables of the new loop, as the old body has them at its end.
  [[nodiscard]] std::vector<Value> passed_on() const {
    std::vector<Value> values = loop_.body().yields;
    values[variable_] = addend();
    values.insert(values.end(), carried_.begin(), carried_.end());
    return values;
  }

  /// Adds the last dot and its releases, on the variables of the new loop.
  Cloner start_late(std::span<const Value> variables, std::vector<Op>& ops, bool passes_turn) {
    Cloner late(kernel_);
    late.map(addend(), variables[variable_]);
    for (std::size_t i = 0; i < carried_.size(); ++i)
      late.map(carried_[i], variables[loop_.variables() + i]);
    for (const std::size_t i : late_) {
      if (i == last_ || i != addition_) ops.push_back(late.clone(ops_[i]));
      if (i == last_ && passes_turn) Builder(kernel_, ops, ops_[i].location).add(Opcode::pass_turn);
    }
    return late;
  }

  /// Gives the variable, with that dot's product in it.
  Value finish_late(Cloner& late, std::vector<Op>& ops) const {
    if (addition_ != last_) ops.push_back(late.clone(ops_[addition_]));
    return late[ops_[addition_].result()];
  }

  /// Where to wait for the late dot: after the last exchange between threads on the way to its next
  /// left factor, which has hidden its latency. From there on, packing that factor into the freed
  /// registers fills the gaps between the arithmetic.
  [[nodiscard]] std::size_t landing() const {
    std::set<Value> needed{ops_[last_].operands[0]};
    std::size_t packing = last_;
    for (std::size_t i = last_; i-- > first_ + 1;) {
      const Op& op = ops_[i];
      if (std::ranges::none_of(op.results, [&](Value value) { return needed.contains(value); }))
        continue;
      if (op.result() == ops_[last_].operands[0] && op.code == Opcode::convert) packing = i;
      const auto is_vote = [&](const Op& other) {
        return other.code == Opcode::vote && other.result() == op.operands[0];
      };
      if (op.code == Opcode::combine ||
          (op.code == Opcode::branch && std::ranges::any_of(ops_, is_vote)))
        return i + 1;
      for_each_use(op, [&](Value value) { needed.insert(value); });
    }
    return packing;
  }

  Block steady_body(bool takes_turns) {
    Block body{.arguments = {kernel_.new_value_like(loop_.index())}};
    for (const Value value : passed_on()) body.arguments.push_back(kernel_.new_value_like(value));
    const std::span variables = std::span(body.arguments).subspan(1);
    Cloner cloner(kernel_);
    cloner.map(loop_.index(), body.arguments[0]);
    for (std::size_t i = 0; i < loop_.variables(); ++i) cloner.map(loop_.current(i), variables[i]);

    // Waiting for the next tiles first keeps ptxas from moving the wait for the dot any earlier.
    const std::size_t wait_at = landing();
    std::set<std::size_t> early;
    for (std::size_t i = wait_at; i < last_; ++i) {
      const Op& op = ops_[i];
      // The loader may not get to a tile until a scalar has passed between it and these warps.
      const auto passes_scalar = [](const Op& inner) {
        return inner.code == Opcode::send || inner.code == Opcode::receive;
      };
      if (contains(op, passes_scalar)) break;
      const Value slot = op.code == Opcode::next_stage ? op.result()
                         : op.code == Opcode::wait     ? op.operands[0]
                                                       : no_value;
      if (std::ranges::count(carried_, slot) > 0) early.insert(i);
    }
    Builder in(kernel_, body.ops, ops_[last_].location);
    const auto add_own = [&](std::size_t from, std::size_t to) {
      for (std::size_t i = from; i < to; ++i) {
        if (i == opening_ && takes_turns) in.add(Opcode::take_turn);
        if (!late_.contains(i) && !early.contains(i)) body.ops.push_back(cloner.clone(ops_[i]));
      }
    };
    add_own(0, first_ + 1);
    Cloner late = start_late(variables, body.ops, takes_turns);
    const Value product = late[ops_[last_].result()];
    cloner.map(loop_.current(variable_), product);
    add_own(first_ + 1, wait_at);
    for (const std::size_t moved : early) body.ops.push_back(cloner.clone(ops_[moved]));
    in.add(Opcode::mma_wait, {product});
    cloner.map(loop_.current(variable_), finish_late(late, body.ops));
    add_own(wait_at, ops_.size());
    for (const Value value : passed_on()) body.yields.push_back(cloner[value]);
    return body;
  }

  Grid& grid_;
  ir::Kernel& kernel_;
  LoopView<Op> loop_;
  const std::vector<Op>& ops_;
  /// The first dot, and the last that goes on adding to its result.
  std::size_t opening_ = 0, first_ = 0;
  std::size_t last_ = 0, addition_ = 0, variable_ = 0;
  /// The positions of the last dot, of its addition and of its releases.
  std::set<std::size_t> late_;
  std::vector<Value> carried_;
  Replacements renamed_;
};

}  // namespace

Grid delay_dots(Grid grid) {
  if (!grid.has_producer() || !grid.schedule.overlap) return grid;
  const bool takes_turns = grid.schedule.ping_pong && grid.groups() > 1;
  bool has_rotated = false;
  Replacements renamed;
  rewrite(grid.kernel, grid.program(), [&](Op& op, Builder& builder) {
    if (op.code != Opcode::loop) return false;
    LoopRotation rotation(grid, op);
    if (!rotation.is_wanted() || !rotation.prepare()) return false;
    rotation.rotate(builder, takes_turns);
    renamed.insert(rotation.renamed().begin(), rotation.renamed().end());
    return has_rotated = true;
  });
  replace_uses(grid.program(), renamed);
  if (has_rotated && takes_turns) {
    // The last group opens the ring.
    std::vector<Op>& ops = grid.kernel.body.ops.back().blocks[0].ops;
    ops.insert(
        ops.begin(),
        {.code = Opcode::pass_turn, .location = grid.location, .attributes = {.flag = true}});
  }
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
