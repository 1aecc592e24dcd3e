#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "codegen/cuda/schedule/accumulation.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

class ReductionDeferrer {
 public:
  explicit ReductionDeferrer(Grid& grid)
      : grid_(grid), kernel_(grid.kernel), definitions_(definitions_in(kernel_, kernel_.body)) {}

  void run() {
    walk(grid_.program(), [&](Op& op) {
      for (std::size_t i = 0; op.code == Opcode::loop && i < op.results.size(); ++i) defer(op, i);
    });
    rewrite(kernel_, grid_.program(), [&](Op& op, Builder& builder) {
      if (op.code != Opcode::loop) return false;
      std::vector<Op> combines;
      for (std::size_t i = 0; i < op.results.size(); ++i) {
        Value& result = op.results[i];
        if (!owed_.contains(result)) continue;
        const Debt& debt = owed_.at(result);
        if (debt.sharers > 1) share_out(LoopView{op}.initial(i), debt.sharers, builder);
        Op& combine = combines.emplace_back(debt.combine);
        combine.results = {result};
        combine.operands = {result = kernel_.new_value_like(result)};
      }
      builder.add(op.code) = std::move(op);
      for (Op& combine : combines) builder.add(combine.code) = std::move(combine);
      return true;
    });
  }

 private:
  struct Debt {
    Op combine;
    /// Each of the threads that it joins starts from this share of the first value.
    int sharers = 1;
  };

  /// The one kind of `combine` that every term comes from, or null.
  [[nodiscard]] const Op* common_combine(const std::vector<AccumulationStep>& steps,
                                         Shape shape) const {
    const Op* combine = nullptr;
    for (const AccumulationStep& step : steps) {
      if (step.op->code == Opcode::dot) return nullptr;
      if (step.term == no_value) continue;
      const Op* sum = definitions_[step.term];
      if (sum == nullptr || sum->code != Opcode::combine ||
          combiner_of(sum->combiners[0]) != Opcode::add || kernel_.shape(step.term) != shape ||
          (combine != nullptr && (combine->combiners != sum->combiners ||
                                  combine->attributes.layout != sum->attributes.layout))) {
        return nullptr;
      }
      combine = sum;
    }
    return combine;
  }

  void defer(Op& loop, std::size_t variable) {
    const Value total = loop.results[variable];
    const Shape shape = kernel_.shape(total);
    if (shape.is_matrix()) return;
    const auto steps = trace_accumulation(loop, variable).value_or(std::vector<AccumulationStep>());
    const Op* combine = common_combine(steps, shape);
    if (combine == nullptr) return;
    Debt debt{*combine};
    if (!is_constant(definitions_, LoopView{loop}.initial(variable), 0)) {
      const Layout::Group group =
          grid_.layouts[combine->attributes.layout].group_for(combine->combiners[0]);
      debt.sharers = group.high_lane / group.low_lane * group.warps;
      // Only then are the shares exact.
      if (!ir::is_float(kernel_.dtype(total)) || !std::has_single_bit<unsigned>(debt.sharers))
        return;
    }
    owed_[total] = debt;
    for (const AccumulationStep& step : steps) {
      if (step.term == no_value) continue;
      const auto at = step.op->code == Opcode::fma
                          ? step.op->operands.end() - 1
                          : std::ranges::find(step.op->operands, step.term);
      *at = definitions_[step.term]->operands[0];
    }
  }

  void share_out(Value& value, int sharers, Builder& builder) {
    const Value share =
        builder.constant(ir::Scalar::from_double(kernel_.dtype(value), 1.0 / sharers));
    value = add_tile(grid_, builder, {Opcode::multiply, {value, share}}, value,
                     grid_.storage(value), kernel_.values[value].home)
                .result();
  }

  Grid& grid_;
  ir::Kernel& kernel_;
  std::vector<const Op*> definitions_;
  /// By the loop's result.
  std::map<Value, Debt> owed_;
};

}  // namespace

Grid defer_reductions(Grid grid) {
  ReductionDeferrer(grid).run();
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
