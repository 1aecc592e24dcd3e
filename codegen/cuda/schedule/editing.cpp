#include "codegen/cuda/schedule/editing.hpp"

#include <utility>

#include "ir/passes/passes.hpp"

namespace kiln::codegen::cuda {

void replace_uses(Block& block, const Replacements& replacements) {
  const auto replace = [&](Value& value) {
    if (const auto found = replacements.find(value); found != replacements.end())
      value = found->second;
  };
  for (Op& op : block.ops) for_each_use(op, replace);
  for (Value& yielded : block.yields) replace(yielded);
}

bool uses(const Op& op, Value value) {
  bool is_used = false;
  for_each_use(op, [&](Value other) { is_used |= other == value; });
  return is_used;
}

Op& add_tile(Grid& grid, Builder& builder, Op op, Value model, Storage storage, int home) {
  const Value result = grid.kernel.new_value_like(model);
  grid.kernel.values[result].storage = storage;
  grid.kernel.values[result].home = home;
  Op& added = builder.add(op.code, std::move(op.operands));
  added.results = {result};
  added.attributes = op.attributes;
  if (storage != Storage::shared) added.attributes.layout = home;
  return added;
}

Value acquire_slot(Grid& grid, Builder& builder, int buffer) {
  const Buffer& home = grid.buffers[buffer];
  const Value slot = builder.add(Opcode::next_stage, home.dtype).result();
  grid.kernel.values[slot] = {home.dtype, home.name + "_slot", home.shape, Storage::shared, buffer};
  builder.add(Opcode::acquire, {slot});
  return slot;
}

void add_branch(Builder& builder, Value condition, Block taken, Block other,
                std::vector<Value> results) {
  Op& branch = builder.add(Opcode::branch, {condition});
  branch.blocks.push_back(std::move(taken));
  branch.blocks.push_back(std::move(other));
  branch.results = std::move(results);
}

bool is_constant(const std::vector<const Op*>& definitions, Value value, double number) {
  const Op* op = value < definitions.size() ? definitions[value] : nullptr;
  if (op == nullptr) return false;
  if (op->code == Opcode::broadcast || op->code == Opcode::convert)
    return is_constant(definitions, op->operands[0], number);
  return op->code == Opcode::constant && op->literal.to_double() == number;
}

std::string quoted_name(const Grid& grid, Value value, const std::string& otherwise) {
  const std::string& name = grid.kernel.values[value].name;
  return name.empty() ? otherwise : "'" + name + "'";
}

Grid without_dead_code(Grid grid) {
  grid.kernel = ir::remove_dead_code(std::move(grid.kernel));
  return grid;
}

}  // namespace kiln::codegen::cuda
