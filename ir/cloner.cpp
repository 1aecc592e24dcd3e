#include "ir/cloner.hpp"

#include <utility>

namespace kiln::ir {

Value Cloner::operator[](Value value) const {
  const auto found = values_.find(value);
  return found == values_.end() ? value : found->second;
}

Op Cloner::clone(const Op& op) {
  Op copy = op;
  for (Value& operand : copy.operands) operand = (*this)[operand];
  for (Block& block : copy.blocks) block = clone(block);
  for (Value& result : copy.results) {
    const Value fresh = kernel_.new_value_like(result);
    values_[std::exchange(result, fresh)] = fresh;
  }
  return copy;
}

Block Cloner::clone(const Block& block) {
  Block copy;
  for (const Value argument : block.arguments)
    copy.arguments.push_back(values_[argument] = kernel_.new_value_like(argument));
  for (const Op& op : block.ops) copy.ops.push_back(clone(op));
  for (const Value yielded : block.yields) copy.yields.push_back((*this)[yielded]);
  return copy;
}

}  // namespace kiln::ir
