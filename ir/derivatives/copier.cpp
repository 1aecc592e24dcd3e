#include "ir/derivatives/copier.hpp"

#include <fmt/format.h>

#include "ir/limits.hpp"

namespace kiln::ir::derivatives {

Value Copier::operator[](Value original) const {
  const auto found = copies_.find(original);
  return found == copies_.end() ? original : found->second;
}

std::vector<Value> Copier::operator[](std::span<const Value> originals) const {
  std::vector<Value> result;
  result.reserve(originals.size());
  for (const Value original : originals) result.push_back((*this)[original]);
  return result;
}

Value Copier::define(Value original) {
  return copies_[original] = kernel_.new_value_like(original);
}

Op Copier::heading(const Op& op) const {
  Op result = op;
  result.blocks.clear();
  result.results.clear();
  result.operands = (*this)[op.operands];
  return result;
}

void Copier::copy(std::span<const Op> ops, std::vector<Op>& into, const Filter& keeps) {
  for (const Op& op : ops) {
    if (kernel_.values.size() > limits::inlined_size) {
      fail(op.location,
           fmt::format("the derivative has more than {} expressions", limits::inlined_size));
    }
    const bool is_dropped = info(op.code).nature == Nature::effect && !(keeps && keeps(op));
    if ((is_dropped && op.results.empty()) || (!keeps && declarations_.pass_of(op) != nullptr))
      continue;
    if (is_dropped) fail(op.location, "an atomic's old value cannot be worked out again");
    Op result = heading(op);
    for (const Block& block : op.blocks) {
      Block& inner = result.blocks.emplace_back();
      for (const Value argument : block.arguments) inner.arguments.push_back(define(argument));
      copy(block.ops, inner.ops, keeps);
      inner.yields = (*this)[block.yields];
    }
    for (const Value value : op.results) result.results.push_back(define(value));
    if (op.code == Opcode::scratch) kernel_.parameters[op.parameter].extents = result.operands;
    if (op.blocks.empty() || !op.results.empty() || has_effect(result))
      into.push_back(std::move(result));
  }
  // The copies may be differentiated in turn. A factor comes after the value that it belongs to.
  for (const Op& op : ops) {
    if (declarations_.partials_of(op) == nullptr) continue;
    std::vector<Partial> partials = *declarations_.partials_of(op);
    for (Partial& partial : partials) partial = {(*this)[partial.input], (*this)[partial.factor]};
    declarations_.partials[(*this)[op.result()]] = std::move(partials);
  }
}

}  // namespace kiln::ir::derivatives
