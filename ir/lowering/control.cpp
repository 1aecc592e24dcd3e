#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "ir/lowering/lowering.hpp"
#include "ir/reduction.hpp"

namespace kiln::ir::lowering {

using syntax::Statement;

/// `indices` name the block's first arguments.
void Lowering::lower_into(Block& block, const syntax::Statements& body,
                          std::span<const syntax::Name> indices) {
  Block* outer = std::exchange(block_, &block);
  outer_blocks_.push_back(outer);
  const std::size_t names = scope_.size();
  for (std::size_t i = 0; i < indices.size(); ++i) {
    define(indices[i], {block.arguments[i], indices[i].location});
  }
  lower(body);
  scope_.truncate(names);
  outer_blocks_.pop_back();
  block_ = outer;
}

void Lowering::lower(const syntax::If& form, const Statement& statement) {
  Op op{.code = Opcode::branch, .blocks = std::vector<Block>(2), .location = statement.location};
  op.operands = {value_of(lower(form.condition), DType::boolean, "the condition")};
  // The other arm may use an argument that the call has left out.
  if (const auto known = known_.find(op.operands[0]); known != known_.end())
    return lower_into(*block_, known->second ? form.then : form.otherwise);
  const std::vector<std::size_t> assigned = scope_.assigned_in(statement);

  // Holds the variables as they were before the branch, and then as the first arm left them.
  std::vector<Binding> other;
  other.reserve(assigned.size());
  for (const std::size_t index : assigned) other.push_back(scope_[index]);
  lower_into(op.blocks[0], form.then);
  for (std::size_t i = 0; i < assigned.size(); ++i) std::swap(other[i], scope_[assigned[i]]);
  lower_into(op.blocks[1], form.otherwise);
  for (std::size_t i = 0; i < assigned.size(); ++i) {
    Binding& binding = scope_[assigned[i]];
    binding.operand = merge(op, other[i].operand, binding.operand, binding.name.text);
  }
  block_->ops.push_back(std::move(op));
}

/// What a variable is after a branch whose arms leave it as `first` and `second`.
Operand Lowering::merge(Op& branch, const Operand& first, const Operand& second,
                        std::string_view name) {
  const syntax::Nesting nesting = enter(branch.location);
  if (!first.is_set() || !second.is_set()) return {};
  if (first.record() != nullptr && first.names() == second.names()) {
    return second.map([&](const Field& field) {
      return merge(branch, *first.field(field.name), field.operand, field.name);
    });
  }
  const bool are_values = first.value() != nullptr && second.value() != nullptr;
  if (!are_values || type_of(first) != type_of(second)) {
    if (are_values) retype_if_untyped(second, first);
    fail(second.location,
         fmt::format("the branches give '{}' different types: {} and {}", name, describe(first),
                     describe(second)),
         fmt::format("the other branch is at {}", first.location.to_string()) +
             (are_values ? fmt::format("; write {}(...) to convert this value", describe(first))
                         : ""));
  }
  branch.blocks[0].yields.push_back(*first.value());
  branch.blocks[1].yields.push_back(*second.value());
  branch.results.push_back(kernel_.new_value(type_of(first), std::string(name)));
  return {branch.results.back(), second.location, second.untyped};
}

std::int64_t Lowering::block_size(const syntax::Expression& expression) {
  const Operand operand = lower(expression);
  const auto* size = std::get_if<WideInt>(operand.literal());
  if (size == nullptr || *size < 1 || *size > reduction_chunk ||
      !std::has_single_bit(static_cast<unsigned>(*size))) {
    fail(expression.location,
         fmt::format("a block's size must be a literal power of two, at most {}", reduction_chunk));
  }
  return static_cast<std::int64_t>(*size);
}

void Lowering::require_own_variables(const Statement& stage, std::string_view worker,
                                     std::string_view note) {
  if (stage_ != nullptr) fail(stage.location, "one stage cannot stand inside another", "use 'for'");
  for (const std::size_t index : scope_.assigned_in(stage)) {
    fail(stage.location,
         fmt::format("every {} would assign '{}', which is declared outside this '{}'", worker,
                     scope_[index].name.text, worker == "element" ? "each" : "grid"),
         note);
  }
}

void Lowering::lower(const syntax::Each& form, const Statement& statement) {
  const Location where = statement.location;
  require_own_variables(statement, "element",
                        "combine the elements with 'reduce total = sum(value)'");
  Op op{.code = Opcode::each, .blocks = std::vector<Block>(1), .location = where};
  op.operands = {at(where).cast(integer_of(lower(form.count), "the count"), DType::i64)};
  if (form.block_size) op.block_size = block_size(*form.block_size);
  std::vector<syntax::Name> indices{form.index};
  if (form.block_index) indices.push_back(*form.block_index);
  op.blocks[0].arguments = {kernel_.new_value(DType::i64)};
  if (form.block_size) op.blocks[0].arguments.push_back(kernel_.new_value(DType::i64));

  OpenStage stage{&op};
  stage_ = &stage;
  lower_into(op.blocks[0], form.body, indices);
  stage_ = nullptr;
  for (std::size_t i = 0; i < stage.reduced.size(); ++i) {
    op.results.push_back(kernel_.new_value(kernel_.type(op.blocks[0].yields[i])));
    define(stage.reduced[i], {op.results.back(), stage.reduced[i].location});
  }
  block_->ops.push_back(std::move(op));
}

void Lowering::lower(const syntax::Reduce& form, const Statement& statement) {
  if (stage_ == nullptr || stage_->op->code != Opcode::each ||
      block_ != stage_->op->blocks.data()) {
    fail(statement.location, "'reduce' must stand directly inside an 'each'",
         "to leave elements out, reduce select(keep, value, 0)");
  }
  const auto* how = std::find_if(global_reductions.begin(), global_reductions.end(),
                                 [&](const auto& row) { return row.spelling == form.how.text; });
  if (how == global_reductions.end()) {
    fail(form.how.location, "expected 'sum', 'min', 'max', 'all' or 'any'");
  }
  const Value value = value_of(lower(form.value));
  const Type type = kernel_.type(value);
  require_type(type, how->accepts, how->spelling, form.value.location);
  if (type.is_variable() && !form.is_each) {
    fail(form.value.location,
         "a reduction spans a list's members, so its type cannot be a variable");
  }
  if (form.is_each) stage_->op->member_results.push_back(block_->yields.size());
  block_->yields.push_back(value);
  stage_->op->combiners.push_back(how->combiner);
  stage_->reduced.push_back(form.name);
}

}  // namespace kiln::ir::lowering
