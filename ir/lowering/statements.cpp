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
  // What an atomic operation finds may be ignored.
  if (count == 0 && results.size() == 1 && results[0].value() != nullptr && !block_->ops.empty()) {
    const Op& last = block_->ops.back();
    if (last.is_atomic && last.results == std::vector{*results[0].value()}) return {};
  }
  if (results.size() == count) return results;
  fail(values.front().location, fmt::format("expected {} value{}, but got {}", count,
                                            count == 1 ? "" : "s", results.size()));
}

void Lowering::lower(const syntax::Declaration& form, const Statement& /*statement*/) {
  Operands values(form.names.size());
  if (!form.values.empty()) values = lower_values(form.values, form.names.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    Binding binding{form.names[i], {}, form.is_mutable};
    if (form.type) binding.type = scope_.type(*form.type);
    if (!form.values.empty() && (form.is_mutable || form.type)) {
      give(binding, values[i]);
    } else {
      binding.operand = values[i];
    }
    name_value(binding.operand, binding.name.text);
    scope_.define(std::move(binding));
  }
}

void Lowering::lower(const syntax::Assignment& form, const Statement& /*statement*/) {
  const Operands values = lower_values(form.values, form.targets.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Expression& target = form.targets[i];
    if (target.kind == Expression::Kind::index) {
      store(target, values[i]);
    } else {
      assign(target, values[i]);
    }
  }
}

void Lowering::assign(const Expression& target, const Operand& source) {
  if (target.kind == Expression::Kind::field) {
    lower_field(target);
    return assign(*target.subject, lower(*target.subject).with(target.name, source));
  }
  if (target.kind != Expression::Kind::name)
    fail(target.location, "only a 'var' or a tensor's element can be assigned");
  const std::optional<std::size_t> index = scope_.find(target.name);
  if (!index || !scope_[*index].is_mutable) {
    std::string note = "a value that changes is declared with 'var'";
    if (lower_name(target).tensor() != nullptr) {
      note = fmt::format("write an element with {}[...] = value", target.name);
    } else if (!index && scope_.visible(target.name) != nullptr) {
      note = "a function keeps the values that it has captured; return the new one";
    }
    fail(target.location, fmt::format("'{}' cannot be assigned", target.name), note);
  }
  Binding& binding = scope_[*index];
  give(binding, source);
  binding.operand.location = target.location;
  name_value(binding.operand, target.name);
}

/// Makes `source` the variable's value, in the type that the variable has or now gets.
void Lowering::give(Binding& binding, const Operand& source) {
  const std::string role = fmt::format("'{}'", binding.name.text);
  if (binding.operand.record() != nullptr) {
    binding.operand = like(binding.operand, source, role);
  } else if (binding.type) {
    binding.operand = converted(source, *binding.type, binding.untyped, role);
  } else {
    binding.operand = as_variable(source);
    if (binding.operand.record() == nullptr) binding.type = type_of(binding.operand);
    binding.untyped = binding.operand.untyped;
  }
}

void Lowering::require_writable(int tensor, Location where) const {
  if (kernel_.parameters[tensor].is_written) return;
  fail(where, fmt::format("'{}' is read-only", kernel_.parameters[tensor].name),
       "declare it 'inout', or 'out' if its old contents are never read");
}

void Lowering::store(const Expression& target, const Operand& source) {
  const int index = tensor_named(target);
  const Parameter tensor = kernel_.parameters[index];
  require_writable(index, target.location);
  std::vector<Value> operands = lower_indices(target, tensor.rank());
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
