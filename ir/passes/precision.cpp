#include "ir/passes/precision.hpp"

namespace kiln::ir {
namespace {

/// Calls `flow(from, to)` for each float that passes into another without touching memory, and
/// `flow(from, no_value)` for each other use of a value.
template <typename Flow>
void for_each_flow(const Kernel& kernel, const Flow& flow) {
  walk(kernel.body, [&](const Op& op) {
    const auto link = [&](Value from, Value to) {
      flow(from, to != no_value && is_float(kernel.dtype(to)) ? to : no_value);
    };
    if (op.blocks.empty()) {
      const bool computes = !op.results.empty() && op.code != Opcode::load && !op.is_atomic;
      for (const Value operand : op.operands) link(operand, computes ? op.result() : no_value);
      return;
    }
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      for (const Block& block : op.blocks) link(block.yields[i], op.results[i]);
      if (op.code != Opcode::loop) continue;
      const LoopView loop{op};
      link(loop.initial(i), loop.current(i));
      link(loop.initial(i), op.results[i]);
      link(loop.next(i), loop.current(i));
    }
  });
}

std::vector<bool> reachable(const std::vector<std::vector<Value>>& edges,
                            std::vector<Value> pending) {
  std::vector<bool> is_reached(edges.size());
  while (!pending.empty()) {
    const Value value = pending.back();
    pending.pop_back();
    if (is_reached[value]) continue;
    is_reached[value] = true;
    pending.insert(pending.end(), edges[value].begin(), edges[value].end());
  }
  return is_reached;
}

}  // namespace

std::vector<bool> computed_from_dots(const Kernel& kernel, DTypeSet dtypes) {
  std::vector<std::vector<Value>> edges(kernel.values.size());
  for_each_flow(kernel, [&](Value from, Value to) {
    if (to != no_value) edges[from].push_back(to);
  });
  std::vector<Value> products;
  walk(kernel.body, [&](const Op& op) {
    if (op.code == Opcode::dot && dtypes.contains(kernel.dtype(op.operands[0])))
      products.push_back(op.result());
  });
  return reachable(edges, products);
}

std::vector<bool> rounded_to_halves(const Kernel& kernel) {
  std::vector<std::vector<Value>> edges(kernel.values.size());
  std::vector<Value> exact;
  for_each_flow(kernel, [&](Value from, Value to) {
    if (to == no_value) {
      exact.push_back(from);
    } else if (!is_half(kernel.dtype(to))) {
      edges[to].push_back(from);
    }
  });
  std::vector<bool> result = reachable(edges, exact);
  result.flip();
  return result;
}

std::vector<bool> rounded_to_integers(const Kernel& kernel) {
  std::vector<std::vector<Value>> edges(kernel.values.size());
  for_each_flow(kernel, [&](Value from, Value to) {
    if (to != no_value) edges[to].push_back(from);
  });
  std::vector<Value> rounded;
  walk(kernel.body, [&](const Op& op) {
    if (op.code == Opcode::floor || op.code == Opcode::ceil || op.code == Opcode::trunc ||
        op.code == Opcode::round ||
        (op.code == Opcode::cast && (integers | quarters).contains(kernel.dtype(op.result())))) {
      rounded.push_back(op.operands[0]);
    }
  });
  return reachable(edges, rounded);
}

}  // namespace kiln::ir
