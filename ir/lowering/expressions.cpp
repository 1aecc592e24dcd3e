#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "ir/lowering/literal.hpp"
#include "ir/lowering/lowering.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::ir::lowering {

using syntax::Expression;

Lowering::Operands Lowering::lower_many(const Expression& expression) {
  const syntax::Nesting nesting = enter(expression.location);
  const Location where = expression.location;
  switch (expression.kind) {
    case Expression::Kind::number: return {{expression.literal, where}};
    case Expression::Kind::boolean:
      return {{at(where).boolean(std::get<WideInt>(expression.literal) != 0), where}};
    case Expression::Kind::name: return {{lower_name(expression).what, where}};
    case Expression::Kind::operation: return {lower_operation(expression)};
    case Expression::Kind::call: return lower_call(expression);
    case Expression::Kind::index: break;
  }
  const int tensor = tensor_named(expression);
  std::vector<Value> indices = lower_indices(expression, kernel_.parameters[tensor]);
  Op& load = at(where).add(Opcode::load, kernel_.parameters[tensor].type, std::move(indices));
  load.parameter = tensor;
  load.is_masked = expression.is_masked;
  return {{load.result(), where}};
}

Operand Lowering::lower(const Expression& expression) {
  const Operands results = lower_many(expression);
  if (results.size() == 1) return results.front();
  fail(expression.location,
       fmt::format("'{}' gives {} values, where one is needed", expression.name, results.size()));
}

Operand Lowering::lower_name(const Expression& expression) {
  const std::string_view name = expression.name;
  const Location where = expression.location;
  if (const auto index = scope_.find(name)) {
    const Operand& operand = scope_[*index].operand;
    if (!std::holds_alternative<std::monostate>(operand.what)) return operand;
    fail(where, fmt::format("'{}' has not been given a value on every path to here", name));
  }
  const syntax::Module::Symbol* symbol = scope_.module().find({name, where});
  if (symbol == nullptr && !scope_.find_type(name)) {
    fail(where, fmt::format("unknown name '{}'{}", name, detail::suggestion(name, scope_.names())));
  }
  if (symbol == nullptr || symbol->constant == nullptr) {
    fail(where, fmt::format("'{0}' is not a value; call it, as in {0}(x)", name));
  }
  if (std::find(active_.begin(), active_.end(), symbol->constant) != active_.end()) {
    fail(where, fmt::format("'{}' is defined in terms of itself", name));
  }
  active_.push_back(symbol->constant);
  Scope user = std::exchange(scope_, Scope(*symbol->owner));
  const Operand result = lower(symbol->constant->value);
  scope_ = std::move(user);
  active_.pop_back();
  return result;
}

Operand Lowering::lower_operation(const Expression& expression) {
  const Location where = expression.location;
  if (expression.code == Opcode::equal || expression.code == Opcode::not_equal) {
    const Expression& left = expression.operands[0];
    const Expression& right = expression.operands[1];
    if (left.kind == Expression::Kind::name && right.kind == Expression::Kind::name &&
        scope_.find_type(left.name)) {
      Op& same = at(where).add(Opcode::same_type, DType::boolean);
      same.types = {scope_.type({left.name, left.location}),
                    scope_.type({right.name, right.location})};
      if (expression.code == Opcode::equal) return {same.result(), where};
      return {at(where).apply(Opcode::logical_not, {same.result()}), where};
    }
  }
  Operands operands;
  std::vector<syntax::Literal> literals;
  for (const Expression& operand : expression.operands) {
    operands.push_back(lower(operand));
    if (const auto* literal = operands.back().literal()) literals.push_back(*literal);
  }
  if (literals.size() == operands.size()) {
    if (const auto folded = fold_literals(expression.code, literals, where))
      return {*folded, where};
  }
  return apply(info(expression.code), operands, where);
}

Operand Lowering::apply(const OpcodeInfo& operation, const Operands& operands, Location where) {
  std::vector<Value> values;
  std::span<const Operand> alike = operands;
  if (operation.code == Opcode::select) {
    values.push_back(value_of(operands[0], DType::boolean, "the condition"));
    alike = alike.subspan(1);
  }
  Type type = common_type(alike, operation.spelling);
  if (operation.accepts == single && operands[0].literal() != nullptr) type = DType::f32;
  require_type(type, operation.accepts, operation.spelling, where);
  for (const Operand& operand : alike) values.push_back(value_of(operand, type, {}));
  return {at(where).apply(operation.code, std::move(values)), where};
}

int Lowering::tensor_named(const Expression& expression) {
  const Operand operand = lower_name(expression);
  if (const auto* tensor = std::get_if<TensorName>(&operand.what)) return tensor->parameter;
  fail(expression.location, fmt::format("'{}' is not a tensor", expression.name));
}

/// The indices, and then the mask if there is one.
std::vector<Value> Lowering::lower_indices(const Expression& access, const Parameter& tensor) {
  const std::size_t count = access.operands.size() - (access.is_masked ? 1 : 0);
  if (count != tensor.rank()) {
    fail(access.location, fmt::format("'{}' takes {} {}, but got {}", access.name, tensor.rank(),
                                      tensor.rank() == 1 ? "index" : "indices", count));
  }
  std::vector<Value> values;
  for (const Expression& operand : access.operands) {
    values.push_back(values.size() < count
                         ? integer_of(lower(operand), "an index")
                         : value_of(lower(operand), DType::boolean, "the condition"));
  }
  return values;
}

}  // namespace kiln::ir::lowering
