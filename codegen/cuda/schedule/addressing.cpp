#include "codegen/cuda/schedule/addressing.hpp"

#include <algorithm>

#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {

Addressing::Addressing(Grid& grid) : grid_(grid), is_written_(grid.kernel.parameters.size()) {
  // The printer follows an expression by recursion.
  constexpr int deepest = 96;
  const auto is_float = [&](Value value) { return ir::is_float(grid.kernel.dtype(value)); };
  walk(grid.kernel.body, [&](const Op& op) {
    if (op.code == Opcode::write) is_written_[op.parameter] = true;
  });
  walk(grid.kernel.body, [&](const Op& op) {
    if (op.results.size() != 1 || !grid.kernel.shape(op.result()).is_tile()) return;
    const bool reads = op.code == Opcode::read;
    if (reads ? is_written(op.parameter) : !is_tile_index(op.code) && !is_pointwise(op.code))
      return;
    const bool divides_or_rounds =
        (op.code == Opcode::divide && is_float(op.result())) ||
        (op.code == Opcode::cast && is_float(op.operands[0]) && !is_float(op.result()));
    Tile tile{op, reads || divides_or_rounds};
    for (const Value input : inputs_of(op)) {
      if (!grid.kernel.shape(input).is_tile()) continue;
      const auto part = tiles_.find(input);
      if (part == tiles_.end() || part->second.depth >= deepest) return;
      tile.is_dear |= part->second.is_dear;
      tile.depth = std::max(tile.depth, part->second.depth + 1);
    }
    tiles_.emplace(op.result(), std::move(tile));
  });
}

bool Addressing::is_addressable(Value value) const {
  return !grid_.kernel.shape(value).is_tile() || tiles_.contains(value);
}

bool Addressing::is_formula(Value value) const {
  const auto found = tiles_.find(value);
  return found != tiles_.end() ? !found->second.is_dear : !grid_.kernel.shape(value).is_tile();
}

Value Addressing::rematerialize(Value value, Builder& builder, Replacements& made) {
  if (grid_.storage(value) == Storage::rematerialized) return value;
  if (const auto known = made.find(value); known != made.end()) return known->second;
  Op copy = tiles_.at(value).definition;
  copy.operands.resize(inputs_of(copy).size());
  for (Value& operand : copy.operands) operand = rematerialize(operand, builder, made);
  copy.results = {grid_.kernel.new_value_like(value)};
  copy.attributes.layout = -1;
  ir::ValueInfo& result = grid_.kernel.values[copy.result()];
  result.storage = Storage::rematerialized;
  result.home = -1;
  return made[value] = (builder.add(copy.code) = copy).result();
}

}  // namespace kiln::codegen::cuda
