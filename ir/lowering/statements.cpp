#include <fmt/format.h>

#include <algorithm>

#include "ir/lowering/lowering.hpp"
#include "kiln/tensor.hpp"

namespace kiln::ir::lowering {

using syntax::Expression;
using syntax::Statement;

void Lowering::lower(const syntax::Statements& statements) {
  for (const Statement& statement : statements) {
    const syntax::Nesting nesting = enter(statement.location);
    std::visit([&](const auto& form) { lower(form, statement); }, statement.form);
  }
}

Lowering::Operands Lowering::lower_values(const std::vector<Expression>& values,
                                          std::size_t count) {
  Operands results;
  for (const Expression& value : values) {
    const Operands some = values.size() == 1 ? lower_many(value) : Operands{lower(value)};
    results.insert(results.end(), some.begin(), some.end());
  }
  if (results.size() == count) return results;
  fail(values.front().location, fmt::format("expected {} value{}, but got {}", count,
                                            count == 1 ? "" : "s", results.size()));
}

void Lowering::lower(const syntax::Declaration& form, const Statement& /*statement*/) {
  Operands values(form.names.size());
  if (!form.values.empty()) values = lower_values(form.values, form.names.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    Binding binding{form.names[i], values[i], form.is_mutable};
    if (form.type) binding.type = scope_.type(*form.type);
    if (!form.values.empty() && (form.is_mutable || form.type)) {
      const Type type = binding.type.value_or(type_of(values[i]));
      binding.type = type;
      binding.operand.what = value_of(values[i], type, fmt::format("'{}'", binding.name.text));
    }
    name_value(binding.operand, binding.name.text);
    scope_.define(binding);
  }
}

void Lowering::lower(const syntax::Assignment& form, const Statement& /*statement*/) {
  const Operands values = lower_values(form.values, form.targets.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Expression& target = form.targets[i];
    if (target.kind == Expression::Kind::index) {
      store(target, values[i]);
    } else if (target.kind == Expression::Kind::name) {
      assign(target, values[i]);
    } else {
      fail(target.location, "only a 'var' or a tensor's element can be assigned");
    }
  }
}

void Lowering::assign(const Expression& target, const Operand& source) {
  const std::optional<std::size_t> index = scope_.find(target.name);
  if (!index || !scope_[*index].is_mutable) {
    const bool is_tensor = std::holds_alternative<TensorName>(lower_name(target).what);
    fail(target.location, fmt::format("'{}' cannot be assigned", target.name),
         is_tensor ? fmt::format("write an element with {}[...] = value", target.name)
                   : "a value that changes is declared with 'var'");
  }
  Binding& binding = scope_[*index];
  const Type type = binding.type.value_or(type_of(source));
  binding.type = type;
  binding.operand = {value_of(source, type, fmt::format("'{}'", target.name)), target.location};
  name_value(binding.operand, target.name);
}

void Lowering::store(const Expression& target, const Operand& source) {
  const int index = tensor_named(target);
  const Parameter tensor = kernel_.parameters[index];
  if (!tensor.is_written) {
    fail(target.location, fmt::format("'{}' is read-only", tensor.name),
         "declare it 'inout', or 'out' if its old contents are never read");
  }
  std::vector<Value> operands = lower_indices(target, tensor);
  operands.push_back(value_of(source, tensor.type, fmt::format("an element of '{}'", tensor.name)));
  Op& op = at(target.location).add(Opcode::store, std::move(operands));
  op.parameter = index;
  op.is_masked = target.is_masked;
}

void Lowering::lower(const syntax::Scratch& form, const Statement& /*statement*/) {
  const Location where = form.name.location;
  Parameter tensor{.name = std::string(form.name.text),
                   .kind = Parameter::Kind::scratch,
                   .type = scope_.type(form.type),
                   .is_erased = form.is_erased,
                   .is_written = true,
                   .per_member = true,
                   .location = where};
  if (form.extents.size() > Tensor::max_rank) fail(where, "a tensor has too many axes");
  for (const Expression& extent : form.extents) {
    tensor.extents.push_back(at(where).cast(integer_of(lower(extent), "a size"), DType::i64));
  }
  const auto is_its_dimension = [&](const Dimension& dimension) {
    return dimension.is_erased && tensor.extents == std::vector{dimension.value};
  };
  if (form.is_erased &&
      std::none_of(kernel_.dimensions.begin(), kernel_.dimensions.end(), is_its_dimension)) {
    fail(where, "[*n] must name the dimension that the kernel's [*n] tensors have");
  }
  const int index = static_cast<int>(kernel_.parameters.size());
  tensor.value = kernel_.new_input(DType::u64, tensor.name, {.index = index});
  at(where).add(Opcode::scratch, tensor.extents).parameter = index;
  kernel_.parameters.push_back(std::move(tensor));
  define(form.name, {TensorName{index}, where});
}

void Lowering::lower(const syntax::Report& form, const Statement& statement) {
  std::vector<Value> operands;
  if (form.condition) {
    operands.push_back(value_of(lower(*form.condition), DType::boolean, "the condition"));
  }
  for (const Expression& value : form.values) operands.push_back(value_of(lower(value)));
  const Location where = form.condition ? form.condition->location : statement.location;
  at(where).add(form.code, std::move(operands)).text = form.format;
}

}  // namespace kiln::ir::lowering
