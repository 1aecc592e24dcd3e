#include "src/signature/order.hpp"

#include <algorithm>

namespace kiln::signature {
namespace {

using ir::Opcode;

// A warm call evaluates conditions as trees, and shared terms could make one exponentially large.
constexpr int max_terms = 64;

bool is_decided_by_key(Opcode code) {
  return code == Opcode::present || code == Opcode::same_type || code == Opcode::logical_not ||
         code == Opcode::logical_and || code == Opcode::logical_or;
}

bool reaches_any_shape(const ir::Kernel& kernel, const ir::Op& op) {
  const bool is_access = op.code == Opcode::load || op.code == Opcode::store;
  return is_access && kernel.parameters[op.parameter].is_erased;
}

bool observes_order(const ir::Kernel& kernel, const ir::Op& op, const ir::Op& each) {
  if (is_block_reduction(op.code)) return true;
  const auto uses = [&](ir::Value index) {
    auto count = std::ranges::count(op.operands, index);
    for (const ir::Block& block : op.blocks) count += std::ranges::count(block.yields, index);
    return count;
  };
  const std::vector<ir::Value>& indices = each.blocks[0].arguments;
  const int to_pick_element = reaches_any_shape(kernel, op) ? 1 : 0;
  return uses(indices[0]) > to_pick_element || (indices.size() > 1 && uses(indices[1]) > 0);
}

}  // namespace

OrderObservers::OrderObservers(const ir::Kernel& kernel) {
  std::vector<Guard> guards;
  find(kernel, kernel.body, nullptr, guards);
}

void OrderObservers::find(const ir::Kernel& kernel, const ir::Block& block, const ir::Op* each,
                          std::vector<Guard>& guards) {
  for (const ir::Op& op : block.ops) {
    if (is_decided_by_key(op.code)) {
      int terms = 1;
      for (const ir::Value operand : op.operands) {
        const auto known = conditions_.find(operand);
        terms += known == conditions_.end() ? max_terms : known->second.terms;
      }
      if (terms <= max_terms) conditions_.emplace(op.result(), Condition{op, terms});
    }
    const bool is_each = op.code == Opcode::each;
    bool observes =
        each != nullptr ? observes_order(kernel, op, *each) : reaches_any_shape(kernel, op);
    if (is_each) observes = !op.results.empty();
    if (observes && (observers_.empty() || observers_.back() != guards)) {
      observers_.push_back(guards);
    }
    const bool is_guard = op.code == Opcode::branch && conditions_.contains(op.operands[0]);
    for (const ir::Block& inner : op.blocks) {
      if (is_guard) guards.push_back({op.operands[0], &inner == &op.blocks.front()});
      find(kernel, inner, is_each ? &op : each, guards);
      if (is_guard) guards.pop_back();
    }
  }
}

bool OrderObservers::evaluate(ir::Value condition, const ir::Specialization& specialization) const {
  const ir::Op& op = conditions_.at(condition).op;
  const auto holds = [&](ir::Value operand) { return evaluate(operand, specialization); };
  switch (op.code) {
    case Opcode::present: return specialization.arguments[op.parameter].is_present;
    case Opcode::same_type:
      return op.types[0].in(specialization.types) == op.types[1].in(specialization.types);
    case Opcode::logical_not: return !holds(op.operands[0]);
    case Opcode::logical_and: return std::ranges::all_of(op.operands, holds);
    default: return std::ranges::any_of(op.operands, holds);
  }
}

bool OrderObservers::are_in(const ir::Specialization& specialization) const {
  return std::ranges::any_of(observers_, [&](const std::vector<Guard>& guards) {
    return std::ranges::all_of(guards, [&](const Guard& guard) {
      return evaluate(guard.condition, specialization) == guard.holds;
    });
  });
}

}  // namespace kiln::signature
