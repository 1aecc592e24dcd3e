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
  const std::size_t names = scope_.size();
  for (std::size_t i = 0; i < indices.size(); ++i) {
    define(indices[i], {block.arguments[i], indices[i].location});
  }
  lower(body);
  scope_.truncate(names);
  block_ = outer;
}

void Lowering::lower(const syntax::If& form, const Statement& statement) {
  Op op{.code = Opcode::branch, .blocks = std::vector<Block>(2), .location = statement.location};
  op.operands = {value_of(lower(form.condition), DType::boolean, "the condition")};
  const std::vector<std::size_t> assigned = scope_.assigned_in(statement);
  size_ += assigned.size();

  // Holds the variables as they were before the branch, and then as the first arm left them.
  std::vector<Binding> other;
  other.reserve(assigned.size());
  for (const std::size_t index : assigned) other.push_back(scope_[index]);
  lower_into(op.blocks[0], form.then);
  for (std::size_t i = 0; i < assigned.size(); ++i) std::swap(other[i], scope_[assigned[i]]);
  lower_into(op.blocks[1], form.otherwise);

  for (std::size_t i = 0; i < assigned.size(); ++i) {
    Binding& binding = scope_[assigned[i]];
    const Value* first = other[i].operand.value();
    const Value* second = binding.operand.value();
    if (first == nullptr || second == nullptr) {
      binding.operand = {};
      continue;
    }
    const Type type = kernel_.type(*first);
    if (type != kernel_.type(*second)) {
      fail(binding.operand.location,
           fmt::format("the branches give '{}' different types: {} and {}", binding.name.text,
                       kernel_.name_of(type), kernel_.name_of(kernel_.type(*second))),
           fmt::format("the other branch is at {}; write {}(...) to convert this value",
                       other[i].operand.location.to_string(), kernel_.name_of(type)));
    }
    op.blocks[0].yields.push_back(*first);
    op.blocks[1].yields.push_back(*second);
    op.results.push_back(kernel_.new_value(type, std::string(binding.name.text)));
    binding.operand.what = op.results.back();
  }
  block_->ops.push_back(std::move(op));
}

void Lowering::lower(const syntax::For& form, const Statement& statement) {
  const Operands bounds{lower(form.first), lower(form.end)};
  const Type index_type = common_type(bounds, "for");
  require_type(index_type, integers, "for", form.end.location);
  Op op{.code = Opcode::loop, .blocks = std::vector<Block>(1), .location = statement.location};
  for (const Operand& bound : bounds) op.operands.push_back(value_of(bound, index_type, {}));
  Block& body = op.blocks[0];
  body.arguments = {kernel_.new_value(index_type)};

  const std::vector<std::size_t> assigned = scope_.assigned_in(statement);
  size_ += assigned.size();
  for (const std::size_t index : assigned) {
    Binding& binding = scope_[index];
    const Value* initial = binding.operand.value();
    if (initial == nullptr) {
      fail(binding.name.location,
           fmt::format("'{}' needs a value before the loop that assigns it", binding.name.text));
    }
    op.operands.push_back(*initial);
    body.arguments.push_back(
        kernel_.new_value(kernel_.type(*initial), std::string(binding.name.text)));
    binding.operand.what = body.arguments.back();
  }
  lower_into(body, form.body, {&form.index, 1});
  for (const std::size_t index : assigned) {
    Binding& binding = scope_[index];
    body.yields.push_back(std::get<Value>(binding.operand.what));
    op.results.push_back(
        kernel_.new_value(kernel_.type(body.yields.back()), std::string(binding.name.text)));
    binding.operand.what = op.results.back();
  }
  block_->ops.push_back(std::move(op));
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
  if (type.is_variable()) {
    fail(form.value.location,
         "a reduction spans a list's members, so its type cannot be a variable");
  }
  block_->yields.push_back(value);
  stage_->op->combiners.push_back(how->combiner);
  stage_->reduced.push_back(form.name);
}

}  // namespace kiln::ir::lowering
