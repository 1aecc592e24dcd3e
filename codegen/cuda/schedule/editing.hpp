// What the passes over a scheduled grid share.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "codegen/cuda/schedule/grid.hpp"
#include "ir/builder.hpp"
#include "ir/cloner.hpp"

namespace kiln::codegen::cuda {

using ir::Block;
using ir::Builder;
using ir::Cloner;
using ir::LoopView;
using ir::no_value;
using ir::Op;
using ir::Opcode;
using ir::Shape;
using ir::Storage;
using ir::Value;

using Replacements = std::unordered_map<Value, Value>;
void replace_uses(Block& block, const Replacements& replacements);

/// Whether the operation, or anything inside it, uses the value.
bool uses(const Op& op, Value value);

/// Calls `visit` on the block and on each block below it, outermost first.
template <typename Visitor>
void for_each_block(Block& block, const Visitor& visit) {
  visit(block);
  for (Op& op : block.ops) {
    for (Block& inner : op.blocks) for_each_block(inner, visit);
  }
}

/// Adds an operation whose result is like `model`, but for where it lives.
Op& add_tile(Grid& grid, Builder& builder, Op op, Value model, Storage storage, int home);
/// Takes and acquires the next slot of a buffer.
Value acquire_slot(Grid& grid, Builder& builder, int buffer);
/// Adds `if condition` round two finished blocks.
void add_branch(Builder& builder, Value condition, Block taken, Block other = {},
                std::vector<Value> results = {});

/// Whether the value is that number throughout. `definitions` comes from ir::definitions_in.
bool is_constant(const std::vector<const Op*>& definitions, Value value, double number);

/// "'a'", or else `otherwise`.
std::string quoted_name(const Grid& grid, Value value, const std::string& otherwise);

Grid without_dead_code(Grid grid);

}  // namespace kiln::codegen::cuda
