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
    Op one = op;
    one.is_masked = false;
    one.operands.clear();
    Value is_one_element = builder.boolean(true);
    for (const Value index : indices_of(op)) {
      if (!kernel_.shape(index).is_tile()) {
        one.operands.push_back(index);
        continue;
      }
      one.operands.push_back(reduced(op, index, Opcode::min, builder));
      const Value agree = builder.apply(
          Opcode::equal, {one.operands.back(), reduced(op, index, Opcode::max, builder)});
      is_one_element = builder.apply(Opcode::logical_and, {is_one_element, agree});
    }
    std::vector<Block> arms(2);
    Builder inside(kernel_, arms[0].ops, op.location);
    one.operands.push_back(reduced(op, op.operands.back(), op.combiner, inside));
    arms[0].ops.push_back(std::move(one));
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
  AtomicCombiner combiner(kernel, specialization);
  rewrite(kernel, kernel.body,
          [&](Op& op, Builder& builder) { return combiner.expand(op, builder); });
  return kernel;
}

}  // namespace kiln::ir
