#include <algorithm>
#include <array>
#include <utility>

#include "ir/evaluate.hpp"
#include "ir/passes/index_analysis.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

class AtomicCombiner {
 public:
  AtomicCombiner(Kernel& kernel, const Specialization& specialization)
      : kernel_(kernel), analysis_(kernel, specialization) {}

  bool expand(Op& op, Builder& builder) {
    if (!may_collide(op)) return false;
    std::vector<Value> least, greatest;
    std::vector<std::size_t> tiles;
    Value is_one_element = builder.boolean(true);
    for (const Value index : indices_of(op)) {
      const bool is_tile = kernel_.shape(index).is_tile();
      least.push_back(is_tile ? reduced(op, index, Opcode::min, builder) : index);
      greatest.push_back(is_tile ? reduced(op, index, Opcode::max, builder) : index);
      if (!is_tile) continue;
      tiles.push_back(least.size() - 1);
      const Value agree = builder.apply(Opcode::equal, {least.back(), greatest.back()});
      is_one_element = builder.apply(Opcode::logical_and, {is_one_element, agree});
    }
    std::vector<Block> arms(2);
    Builder all(kernel_, arms[0].ops, op.location), some(kernel_, arms[1].ops, op.location);
    all.add(op.code) = joined(op, least, all);
    // An index that is clamped piles up at its ends.
    if (tiles.size() == 1) {
      const Value index = op.operands[tiles[0]];
      const Value has_any =
          op.is_masked ? some.apply(Opcode::less, {least[tiles[0]], greatest[tiles[0]]}) : no_value;
      for (const std::vector<Value>* end : {&least, &greatest}) {
        const Value is_there = some.apply(Opcode::equal, {index, (*end)[tiles[0]]});
        Op one = joined(only_where(op, is_there, some), *end, some);
        some.add(op.code) = has_any == no_value ? one : only_where(one, has_any, some);
        op = only_where(op, some.apply(Opcode::logical_not, {is_there}), some);
      }
    }
    arms[1].ops.push_back(std::move(op));
    builder.add(Opcode::branch, {is_one_element}).blocks = std::move(arms);
    return true;
  }

 private:
  /// Fewer updates than this cost less than the test.
  static constexpr int least_elements = 256;

  [[nodiscard]] bool can_reduce(Value value) const { return size_of(kernel_.dtype(value)) >= 4; }

  [[nodiscard]] bool may_collide(const Op& op) const {
    if (!op.is_atomic || !op.results.empty() || !can_reduce(op.operands.back())) return false;
    const Shape shape = kernel_.shape_of_all(indices_of(op));
    const auto may_be_level = [&](Value index) {
      const IndexFacts facts = analysis_[index];
      return !kernel_.shape(index).is_tile() ||
             (can_reduce(index) && facts.down.step == 0 && facts.across.step == 0);
    };
    return shape.rows * shape.columns >= least_elements &&
           shape == kernel_.shape_of_all(op.operands) &&
           std::ranges::all_of(indices_of(op), may_be_level);
  }

  static Op only_where(Op op, Value condition, Builder& builder) {
    const auto mask = op.operands.begin() + std::ssize(indices_of(op));
    if (op.is_masked) {
      *mask = builder.apply(Opcode::logical_and, {*mask, condition});
    } else {
      op.operands.insert(mask, condition);
    }
    op.is_masked = true;
    return op;
  }

  /// One update for those of `op`, which are all to the element at `indices`.
  Op joined(const Op& op, const std::vector<Value>& indices, Builder& builder) {
    Op one = op;
    one.is_masked = false;
    one.operands = indices;
    one.operands.push_back(reduced(op, op.operands.back(), op.combiner, builder));
    return one;
  }

  /// Over all the updates that `op` makes.
  Value reduced(const Op& op, Value value, Opcode how, Builder& builder) {
    if (op.is_masked) {
      const Value nothing = builder.constant(identity_of(how, kernel_.dtype(value)));
      value = builder.apply(Opcode::select, {op.operands[indices_of(op).size()], value, nothing});
    }
    const Shape whole = kernel_.shape_of_all(op.operands);
    if (how == Opcode::add && kernel_.shape(value) != whole)
      value = builder.broadcast(value, whole);
    const auto reduce = [&](const std::array<Opcode, 3>& codes, Shape to) {
      value = builder.tile(*std::ranges::find(codes, how, combiner_of), kernel_.type(value),
                           {value}, to);
    };
    const auto [rows, columns] = kernel_.shape(value);
    if (columns > 1) reduce({Opcode::row_sum, Opcode::row_min, Opcode::row_max}, {rows, 1});
    if (rows > 1) reduce({Opcode::column_sum, Opcode::column_min, Opcode::column_max}, {});
    return value;
  }

  Kernel& kernel_;
  IndexAnalysis analysis_;
};

}  // namespace

Kernel combine_atomics(Kernel kernel, const Specialization& specialization) {
  const auto has_atomic = [](const Op& op) {
    return contains(op, [](const Op& inner) { return inner.is_atomic; });
  };
  if (std::ranges::none_of(kernel.body.ops, has_atomic)) return kernel;
  AtomicCombiner combiner(kernel, specialization);
  rewrite(kernel, kernel.body,
          [&](Op& op, Builder& builder) { return combiner.expand(op, builder); });
  return kernel;
}

}  // namespace kiln::ir
