#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "ir/passes/bounds.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

/// Whether an iteration that does not take the branch leaves everything as it was.
bool guards_iteration(const Kernel& kernel, const Definitions& definitions, const Op& op,
                      const Op& branch) {
  const LoopView loop{op};
  const auto acts = [&](const Op& other) { return &other != &branch && has_effect(other); };
  if (branch.code != Opcode::branch || std::ranges::any_of(loop.body().ops, acts) ||
      std::ranges::any_of(branch.blocks[1].ops, acts)) {
    return false;
  }
  const auto when_idle = [&](Value value) {
    const auto result = std::ranges::find(branch.results, value);
    return result == branch.results.end()
               ? value
               : branch.blocks[1].yields[result - branch.results.begin()];
  };
  for (std::size_t i = 0; i < loop.variables(); ++i) {
    const Definitions::Definition& made = definitions[loop.next(i)];
    const auto adds_nothing = [&](std::size_t side) {
      return made.code == Opcode::add && is_integer(kernel.dtype(loop.next(i))) &&
             made.operands[side] == loop.current(i) &&
             definitions.is(when_idle(made.operands[1 - side]), 0);
    };
    if (when_idle(loop.next(i)) != loop.current(i) && !adds_nothing(0) && !adds_nothing(1))
      return false;
  }
  return true;
}

/// The new bounds are worked out in i64, before the loop.
class LoopNarrowing {
 public:
  LoopNarrowing(Kernel& kernel, const IndexAnalysis& analysis, const Bounds& bounds, Op& op,
                Builder& before)
      : kernel_(kernel),
        analysis_(analysis),
        bounds_(bounds),
        loop_{op},
        b_(before),
        first_(wide(loop_.first())),
        end_(wide(loop_.end())) {}

  void narrow(Op& branch) {
    if (!is_small(loop_.first()) || !is_small(loop_.end())) return;
    copy_first_iteration();
    if (absorb(branch.operands[0], 0)) branch.operands[0] = b_.boolean(true);
    const Type type = kernel_.type(loop_.index());
    if (stride_ > 1) count_strides(type);
    loop_.first() = b_.cast(first_, type);
    loop_.end() = b_.cast(end_, type);
  }

 private:
  Value wide(Value value) { return b_.cast(value, DType::i64); }
  Value plus(Value value, WideInt number) {
    return b_.apply(Opcode::add, {value, b_.integer(number)});
  }
  /// The steps of `size` that cover `distance`, or 0.
  Value steps_in(Value distance, WideInt size) {
    const Value padded = b_.apply(Opcode::max, {plus(distance, size - 1), b_.integer(0)});
    return b_.apply(Opcode::divide, {padded, b_.integer(size)});
  }

  /// Whether sums of a few such numbers fit an i64.
  [[nodiscard]] bool is_small(Value value) const {
    constexpr WideInt most = WideInt{1} << 60;
    return -most < analysis_[value].range.low && analysis_[value].range.high < most;
  }

  /// Copies the scalar arithmetic that depends on nothing in the loop but its index.
  void copy_first_iteration() {
    unknown_.insert(loop_.body().arguments.begin() + 1, loop_.body().arguments.end());
    copies_[loop_.index()] = loop_.first();
    moving_.insert(loop_.index());
    const auto is_unknown = [&](Value value) { return unknown_.contains(value); };
    for (const Op& op : loop_.body().ops) {
      if (!is_arithmetic(op.code) || std::ranges::any_of(op.operands, is_unknown)) {
        unknown_.insert(op.results.begin(), op.results.end());
        continue;
      }
      Op copy = op;
      for (Value& operand : copy.operands) {
        if (moving_.contains(operand)) moving_.insert(op.result());
        operand = at_first(operand);
      }
      copy.results = {copies_[op.result()] = kernel_.new_value_like(op.result())};
      b_.add(copy.code) = copy;
    }
  }

  [[nodiscard]] Value at_first(Value value) const {
    return copies_.contains(value) ? copies_.at(value) : value;
  }

  /// Leaves out the iterations in which a term fails. Gives whether the condition then always
  /// holds.
  bool absorb(Value condition, int depth) {
    const Definitions::Definition& made = analysis_.definitions()[condition];
    if (made.code == Opcode::logical_and && depth < 4) {
      const bool is_first_absorbed = absorb(made.operands[0], depth + 1);
      return absorb(made.operands[1], depth + 1) && is_first_absorbed;
    }
    if (unknown_.contains(condition)) return false;
    if (made.code == Opcode::equal) return absorb_stride(made.operands[0], made.operands[1]);
    return (made.code == Opcode::less || made.code == Opcode::less_equal) &&
           absorb_limit(made.operands[0], made.operands[1], made.code == Opcode::less ? 1 : 0);
  }

  /// index % size == 0
  bool absorb_stride(Value rest, Value zero) {
    const Definitions& definitions = analysis_.definitions();
    const Definitions::Definition& made = definitions[rest];
    if (made.code != Opcode::remainder || made.operands[0] != loop_.index() ||
        !definitions.is(zero, 0) || analysis_[loop_.index()].range.low < 0 || stride_ > 1) {
      return false;
    }
    const WideInt size = definitions.constant(made.operands[1]).value_or(Scalar{}).to_integer();
    if (size < 1 || size > 1 << 30) return false;
    stride_ = size;
    return true;
  }

  /// low + gap <= high
  bool absorb_limit(Value low, Value high, int gap) {
    if (!is_integer(kernel_.dtype(low)) || !is_small(low) || !is_small(high)) return false;
    WideInt slope = 0;
    const Polynomial difference = bounds_.form_of(high) - bounds_.form_of(low);
    for (const auto& [monomial, coefficient] : difference.terms) {
      if (monomial == Polynomial::Monomial{static_cast<int>(loop_.index())}) {
        slope = coefficient;
      } else if (std::ranges::any_of(monomial, [&](int x) { return moving_.contains(x); })) {
        return false;
      }
    }
    if (slope == 0 || slope > 1 << 30 || slope < -(1 << 30)) return false;
    const Value start = wide(loop_.first());
    const Value excess =
        plus(b_.apply(Opcode::subtract, {wide(at_first(low)), wide(at_first(high))}), gap);
    if (slope < 0) {
      const Value room = b_.apply(Opcode::subtract, {b_.integer(1), excess});
      end_ = b_.apply(Opcode::min, {end_, b_.apply(Opcode::add, {start, steps_in(room, -slope)})});
    } else {
      const Value from = b_.apply(Opcode::add, {start, steps_in(excess, slope)});
      first_ = b_.apply(Opcode::max, {first_, b_.apply(Opcode::min, {from, wide(loop_.end())})});
    }
    return true;
  }

  void count_strides(Type type) {
    first_ = steps_in(first_, stride_);
    end_ = steps_in(end_, stride_);
    const Value index = std::exchange(loop_.index(), kernel_.new_value(type));
    std::vector<Op> head;
    Builder inside(kernel_, head, b_.location());
    inside.apply(Opcode::multiply, {loop_.index(), inside.integer(stride_, type.dtype)});
    inside.rename_last(index);
    loop_.body().ops.insert(loop_.body().ops.begin(), head.begin(), head.end());
  }

  Kernel& kernel_;
  const IndexAnalysis& analysis_;
  const Bounds& bounds_;
  LoopView<Op> loop_;
  Builder& b_;
  Value first_, end_;
  WideInt stride_ = 1;
  /// The values that depend on the index, and those that depend on more.
  std::unordered_set<Value> moving_, unknown_;
  std::unordered_map<Value, Value> copies_;
};

}  // namespace

Kernel narrow_loops(Kernel kernel, const Specialization& specialization) {
  const IndexAnalysis analysis(kernel, specialization);
  const Bounds bounds(kernel, specialization, analysis);
  for (Op& stage : kernel.body.ops) {
    if (stage.code != Opcode::grid) continue;
    rewrite(kernel, stage.blocks[0], [&](Op& op, Builder& before) {
      if (op.code != Opcode::loop || op.is_while) return false;
      std::vector<Op>& ops = op.blocks[0].ops;
      const auto guard = std::ranges::find_if(ops, [&](const Op& inner) {
        return guards_iteration(kernel, analysis.definitions(), op, inner);
      });
      if (guard != ops.end()) LoopNarrowing(kernel, analysis, bounds, op, before).narrow(*guard);
      return false;
    });
  }
  return kernel;
}

}  // namespace kiln::ir
