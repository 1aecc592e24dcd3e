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
    case Expression::Kind::name: return {lower_name(expression)};
    case Expression::Kind::operation: return {lower_operation(expression)};
    case Expression::Kind::call: return lower_call(expression);
    case Expression::Kind::field: return {lower_field(expression)};
    case Expression::Kind::record: return {lower_record(expression)};
    case Expression::Kind::function: return {capture(expression)};
    case Expression::Kind::index: break;
  }
  const Operand subject = subject_of(expression);
  const bool has_two_indices = expression.operands.size() == (expression.is_masked ? 3 : 2);
  if (has_two_indices && (subject.value() != nullptr || subject.record() != nullptr))
    return {lower_gather(subject, expression)};
  const int tensor = tensor_of(subject, expression);
  std::vector<Value> indices = lower_indices(expression, kernel_.parameters[tensor].rank());
  Op& load = at(where).add(Opcode::load, kernel_.parameters[tensor].type, std::move(indices));
  load.parameter = tensor;
  load.is_masked = expression.is_masked;
  return {{load.result(), where}};
}

Operand Lowering::lower(const Expression& expression) {
  Operands results = lower_many(expression);
  if (results.size() == 1) return std::move(results.front());
  fail(expression.location,
       fmt::format("'{}' gives {} values, where one is needed", expression.name, results.size()));
}

Operand Lowering::lower_name(const Expression& expression) {
  const std::string_view name = expression.name;
  const Location where = expression.location;
  if (const Binding* binding = scope_.visible(name)) {
    if (!binding->operand.is_set())
      fail(where, fmt::format("'{}' has not been given a value on every path to here", name));
    return binding->operand.at(where);
  }
  const syntax::Module::Symbol* symbol = scope_.module().find({name, where});
  if (symbol == nullptr || symbol->constant == nullptr) {
    if (std::optional<Function> function = function_named({name, where}))
      return {std::make_shared<const Function>(std::move(*function)), where};
    fail(where, fmt::format("unknown name '{}'{}", name, detail::suggestion(name, scope_.names())));
  }
  if (std::find(active_.begin(), active_.end(), symbol->constant) != active_.end()) {
    fail(where, fmt::format("'{}' is defined in terms of itself", name));
  }
  active_.push_back(symbol->constant);
  const ScopeSwap owner(scope_, Scope(*symbol->owner));
  const Operand result = lower(symbol->constant->value);
  active_.pop_back();
  return result.at(where);
}

Operand Lowering::subject_of(const Expression& expression) {
  return expression.subject ? lower(*expression.subject) : lower_name(expression);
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

Operand Lowering::apply(const OpcodeInfo& operation, Operands operands, Location where) {
  std::vector<Value> values;
  std::span<Operand> alike = operands;
  if (operation.code == Opcode::select) {
    values.push_back(value_of(operands[0], DType::boolean, "the condition"));
    alike = alike.subspan(1);
  }
  widen_to_index(alike);
  Type type = common_type(alike, operation.spelling);
  if (operation.accepts == single && operands[0].literal() != nullptr) type = DType::f32;
  if (type == DType::i64) type = whole_or_real(alike, operation.accepts);
  const Untyped untyped = untyped_result(operation, alike, type, where);
  require_type(type, operation.accepts, operation.spelling, where);
  for (const Operand& operand : alike) values.push_back(value_of(operand, type, {}));
  const Value result = at(where).apply(operation.code, values);
  follow_known(operation.code, values, result);
  return {result, where, untyped};
}

int Lowering::tensor_of(const Operand& subject, const Expression& access) const {
  if (const TensorName* tensor = subject.tensor()) {
    if (pass_ != nullptr && !tensor->is_linked) pass_->unlinked.insert(tensor->parameter);
    return tensor->parameter;
  }
  if (subject.is_absent()) refuse(subject, "a tensor");
  const bool may_be_tile =
      subject.value() != nullptr && stage_ != nullptr && stage_->op->code == Opcode::grid;
  fail(access.location, fmt::format("'{}' is not a tensor", access.name),
       may_be_tile ? "a tile is read with two indices, and changed with 'select'" : "");
}

/// The indices, and then the mask if there is one.
std::vector<Value> Lowering::lower_indices(const Expression& access, std::size_t rank) {
  const std::size_t count = access.operands.size() - (access.is_masked ? 1 : 0);
  if (count != rank) {
    fail(access.location, fmt::format("'{}' takes {} {}, but got {}", access.name, rank,
                                      rank == 1 ? "index" : "indices", count));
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
