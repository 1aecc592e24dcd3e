#include "codegen/cuda/schedule/accumulation.hpp"

#include <algorithm>

namespace kiln::codegen::cuda {
namespace {

class AccumulationTracer {
 public:
  bool through_loop(Op& loop, std::size_t variable) {
    return follow(loop.blocks[0], LoopView{loop}.current(variable),
                  {.loop = &loop, .variable = variable}) == variable;
  }

  std::vector<AccumulationStep> steps;

 private:
  /// The position at which the block yields what has become of the value.
  std::optional<std::size_t> follow(Block& block, Value value, const AccumulationStep& where) {
    for (auto op = block.ops.begin();; ++op) {
      const auto is_user = [&](const Op& other) {
        return other.code != Opcode::mma_wait && uses(other, value);
      };
      op = std::find_if(op, block.ops.end(), is_user);
      const auto yields = std::ranges::count(block.yields, value);
      if (op == block.ops.end()) {
        if (yields != 1) return std::nullopt;
        return std::ranges::find(block.yields, value) - block.yields.begin();
      }
      if (yields > 0 || std::any_of(op + 1, block.ops.end(), is_user)) return std::nullopt;
      const std::optional<std::size_t> result = through(*op, value, where);
      if (!result) return std::nullopt;
      value = op->results[*result];
    }
  }

  std::optional<std::size_t> through(Op& op, Value value, AccumulationStep step) {
    if (op.code == Opcode::branch) {
      const std::optional<std::size_t> result = follow(op.blocks[0], value, step);
      return result == follow(op.blocks[1], value, step) ? result : std::nullopt;
    }
    int count = 0;
    for_each_use(op, [&](Value other) { count += other == value ? 1 : 0; });
    const std::size_t at = std::ranges::find(op.operands, value) - op.operands.begin();
    if (count != 1 || at == op.operands.size()) return std::nullopt;
    if (op.code == Opcode::loop)
      return at >= 2 && through_loop(op, at - 2) ? std::optional(at - 2) : std::nullopt;
    step.op = &op;
    if (op.code == Opcode::add) {
      step.term = op.operands[1 - at];
    } else if (op.code == Opcode::multiply || (op.code == Opcode::fma && at < 2)) {
      step.factor = op.operands[1 - at];
      if (op.code == Opcode::fma) step.term = op.operands[2];
    } else if (op.code != Opcode::dot || at != 2) {
      return std::nullopt;
    }
    steps.push_back(step);
    return 0;
  }
};

}  // namespace

std::optional<std::vector<AccumulationStep>> trace_accumulation(Op& loop, std::size_t variable) {
  AccumulationTracer tracer;
  return tracer.through_loop(loop, variable) ? std::optional(tracer.steps) : std::nullopt;
}

bool only_accumulates(const Grid& grid, Op& loop) {
  const std::vector<Op>& ops = loop.blocks[0].ops;
  const std::vector<Value> outer = captures_of(loop);
  const auto outlasts = [&](Value factor) {
    if (std::ranges::count(outer, factor) > 0) return true;
    return grid.storage(factor) == Storage::shared && grid.buffer_of(factor).depth > 1 &&
           grid.buffer_of(factor).sync == Buffer::Sync::ring;
  };
  const auto stays_pending = [&](const AccumulationStep& step) {
    const Op& op = *step.op;
    return grid.can_overlap(op) && outlasts(op.operands[0]) && outlasts(op.operands[1]);
  };
  std::ptrdiff_t pending = 0;
  for (std::size_t i = 0; i < loop.results.size(); ++i) {
    const auto steps = trace_accumulation(loop, i);
    if (steps && std::ranges::all_of(*steps, stays_pending)) pending += std::ssize(*steps);
  }
  const auto holds_dot = [](const Op& op) { return !op.blocks.empty() && contains(op, is_dot); };
  return pending > 0 && pending == std::ranges::count_if(ops, is_dot) &&
         std::ranges::none_of(ops, holds_dot);
}

}  // namespace kiln::codegen::cuda
