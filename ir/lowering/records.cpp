#include <fmt/format.h>

#include <algorithm>

#include "ir/limits.hpp"
#include "ir/lowering/lowering.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::ir::lowering {
namespace {

/// Records share their fields, so a short text can nest many. This counts them as if it did not.
void count_fields(const Operand& operand, std::size_t& size, int depth) {
  if (operand.record() == nullptr || size > limits::inlined_size) return;
  if (depth >= limits::nesting) {
    fail(operand.location,
         fmt::format("this record is nested more than {} levels deep", limits::nesting));
  }
  size += operand.record()->size();
  for (const Field& field : *operand.record()) count_fields(field.operand, size, depth + 1);
}

}  // namespace

std::vector<std::string_view> Operand::names() const {
  std::vector<std::string_view> result;
  if (record() == nullptr) return result;
  for (const Field& known : *record()) result.push_back(known.name);
  return result;
}

const Operand* Operand::field(std::string_view name) const {
  if (record() == nullptr) return nullptr;
  const auto found = std::ranges::lower_bound(*record(), name, {}, &Field::name);
  return found != record()->end() && found->name == name ? &found->operand : nullptr;
}

Operand Operand::with(std::string_view name, const Operand& replacement) const {
  return map([&](const Field& known) { return known.name == name ? replacement : known.operand; });
}

Operand Lowering::lower_record(const syntax::Expression& expression) {
  std::map<std::string_view, Operand> sorted;
  for (const syntax::Expression& field : expression.operands) {
    const Operand operand = lower(field);
    if (!sorted.emplace(field.label, operand).second)
      fail(field.location, fmt::format("the field '{}' is given twice", field.label));
    if (operand.record() == nullptr) name_value(operand, field.label);
  }
  auto fields = std::make_shared<Record>();
  for (auto& [name, operand] : sorted) fields->push_back({name, std::move(operand)});
  Operand record{std::move(fields), expression.location};
  count_fields(record, size_, 0);
  const syntax::Nesting within_limit = enter(expression.location);
  return record;
}

Operand Lowering::lower_field(const syntax::Expression& expression) {
  const Operand record = lower(*expression.subject);
  if (record.record() == nullptr) refuse(record, "a record");
  if (const Operand* field = record.field(expression.name)) return field->at(expression.location);
  std::vector<std::string> names;
  for (const Field& field : *record.record()) names.emplace_back(field.name);
  fail(expression.location,
       fmt::format("this record has no field '{}'{}", expression.name,
                   detail::suggestion(expression.name, names)),
       fmt::format("it has {}", fmt::join(names, ", ")));
}

Operand Lowering::like(const Operand& model, const Operand& source, std::string_view role) {
  ++size_;
  if (model.record() == nullptr) return converted(source, type_of(model), model.untyped, role);
  if (model.names() != source.names()) {
    fail(source.location,
         fmt::format("{} must be {}, but this is {}", role, describe(model), describe(source)));
  }
  return source.map([&](const Field& field) {
    return like(*model.field(field.name), field.operand, fmt::format("the field '{}'", field.name));
  });
}

Operand Lowering::as_variable(const Operand& source) {
  return source.map_leaves({}, [&](const Operand& leaf, std::string_view /*name*/) {
    size_ += source.record() == nullptr ? 0 : 1;
    if (leaf.function() != nullptr && leaf.function()->name == "fn")
      fail(leaf.location, "a 'var' cannot hold a function", "name it with 'let'");
    Type type = type_of(leaf);
    if (leaf.literal() == nullptr) return leaf;
    const Untyped untyped = new_untyped(type, type == DType::f64 ? reals : numbers, leaf.location);
    return Operand{value_of(leaf, type, {}), leaf.location, untyped};
  });
}

}  // namespace kiln::ir::lowering
