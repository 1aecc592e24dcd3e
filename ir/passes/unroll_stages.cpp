#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "ir/builder.hpp"
#include "ir/cloner.hpp"
#include "ir/limits.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

WideInt bound_of(const Kernel& kernel, const Op& loop, Value bound) {
  const auto made = std::ranges::find(kernel.body.ops, std::vector{bound}, &Op::results);
  if (made == kernel.body.ops.end() || made->code != Opcode::constant)
    fail(loop.location, "the bounds of a 'for' round stages must be constants");
  return made->literal.to_integer();
}

/// `budget` is the number of iterations that the kernel may still have.
std::vector<Op> unrolled(Kernel& kernel, const Op& op, WideInt& budget) {
  const LoopView loop{op};
  const WideInt first = bound_of(kernel, op, loop.first());
  const WideInt end = bound_of(kernel, op, loop.end());
  budget -= std::max<WideInt>(end - first, 0);
  if (budget < 0) {
    fail(op.location, fmt::format("a kernel's loops round stages may have at most {} iterations",
                                  limits::stage_iterations));
  }
  std::vector<Op> ops;
  Builder builder(kernel, ops, op.location);
  std::vector<Value> variables(op.operands.begin() + 2, op.operands.end());
  for (WideInt index = first; index < end; ++index) {
    Cloner cloner(kernel);
    cloner.map(loop.index(), builder.integer(index, kernel.dtype(loop.index())));
    for (std::size_t i = 0; i < variables.size(); ++i) cloner.map(loop.current(i), variables[i]);
    for (const Op& inner : loop.body().ops) ops.push_back(cloner.clone(inner));
    for (std::size_t i = 0; i < variables.size(); ++i) variables[i] = cloner[loop.next(i)];
  }
  for (std::size_t i = 0; i < variables.size(); ++i)
    builder.add(Opcode::cast, {variables[i]}).results = {op.results[i]};
  return ops;
}

}  // namespace

Kernel unroll_stages(Kernel kernel) {
  const auto holds_loop = [](const Op& op) { return contains(op, repeats_stages); };
  WideInt budget = limits::stage_iterations;
  // Folding brings the next loop to the top level, with constants for its bounds.
  while (std::ranges::any_of(kernel.body.ops, holds_loop)) {
    kernel = simplify(std::move(kernel));
    std::vector<Op>& ops = kernel.body.ops;
    const auto loop = std::ranges::find_if(ops, holds_loop);
    if (loop == ops.end()) break;
    if (!repeats_stages(*loop))
      fail(loop->location, "the condition of an 'if' round stages must be a constant");
    const std::vector<Op> iterations = unrolled(kernel, *loop, budget);
    ops.insert(ops.erase(loop), iterations.begin(), iterations.end());
  }
  return kernel;
}

}  // namespace kiln::ir
