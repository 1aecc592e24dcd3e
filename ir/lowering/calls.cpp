#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "ir/lowering/lowering.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::ir::lowering {
namespace {

using syntax::Definition;
using syntax::Expression;

void require_arguments(const Expression& call, std::size_t count) {
  if (call.operands.size() == count) return;
  fail(call.location, fmt::format("'{}' takes {} argument{}, but got {}", call.name, count,
                                  count == 1 ? "" : "s", call.operands.size()));
}

[[noreturn]] void unknown_function(const Expression& call, const Scope& scope) {
  std::vector<std::string> names = scope.module().visible_names();
  for (const OpcodeInfo& row : opcode_table) {
    if (row.notation == Notation::call) names.emplace_back(row.spelling);
  }
  fail(call.location,
       fmt::format("unknown function '{}'{}", call.name, detail::suggestion(call.name, names)));
}

std::string heading_of(const Definition& function) {
  std::vector<std::string> variables;
  std::vector<std::string_view> types;
  for (const auto& [name, allowed] : function.type_parameters) {
    variables.push_back(fmt::format("{}: {}", name.text, allowed.spelling()));
  }
  for (const syntax::Parameter& parameter : function.parameters)
    types.push_back(parameter.type.text);
  return fmt::format("{}{}({})", function.name.text,
                     variables.empty() ? "" : fmt::format("<{}>", fmt::join(variables, ", ")),
                     fmt::join(types, ", "));
}

bool takes_tensor(const syntax::Parameter& parameter) { return parameter.type.text == "tensor"; }

}  // namespace

// The file's own functions come before the built-in ones, so a new built-in breaks no kernel.
Lowering::Operands Lowering::lower_call(const Expression& call) {
  if (const auto type = scope_.find_type(call.name)) {
    require_arguments(call, 1);
    return {lower_cast(*type, lower(call.operands[0]), call.location)};
  }
  const syntax::Module::Symbol* symbol = scope_.module().find({call.name, call.location});
  const bool is_defined = symbol != nullptr && !symbol->functions.empty();
  if (!is_defined && call.name == "bitcast") return {lower_bitcast(call)};
  if (!is_defined && call.name == "present") return {lower_present(call)};
  if (!is_defined && call.name == "atomic_add") {
    require_arguments(call, 2);
    lower_atomic_add(call);
    return {};
  }
  const OpcodeInfo* builtin = find_opcode(Notation::call, call.name);
  if (!is_defined && builtin == nullptr) unknown_function(call, scope_);

  Operands arguments;
  for (const Expression& argument : call.operands) arguments.push_back(lower(argument));
  if (is_defined) return call_function(*symbol, arguments, call);
  if (builtin->code == Opcode::dot && arguments.size() == 2) {
    arguments.push_back({syntax::Literal(0.0), call.location});
  } else {
    require_arguments(call, builtin->arity);
  }
  if (builtin->nature == Nature::tile || builtin->nature == Nature::target) {
    return {apply_to_tiles(*builtin, arguments, call.location)};
  }
  return {apply(*builtin, arguments, call.location)};
}

Operand Lowering::lower_cast(Type to, const Operand& operand, Location where) {
  const DTypeSet possible = kernel_.possible_dtypes(to);
  const bool takes_literal = (type_of(operand) == DType::f64 ? floats : numbers).contains(possible);
  if (operand.literal() != nullptr && takes_literal) return {value_of(operand, to, {}), where};
  return {at(where).cast(value_of(operand), to), where};
}

Operand Lowering::lower_bitcast(const Expression& call) {
  require_arguments(call, 2);
  const Expression& target = call.operands[0];
  if (target.kind != Expression::Kind::name) fail(target.location, "expected a type");
  const Type to = scope_.type({target.name, target.location});
  const Value value = value_of(lower(call.operands[1]));
  const Type from = kernel_.type(value);
  for (const Type type : {from, to}) require_type(type, numbers, "bitcast", call.location);
  const auto dtypes = (kernel_.possible_dtypes(from) | kernel_.possible_dtypes(to)).members();
  for (const DType dtype : dtypes) {
    if (size_of(dtype) == size_of(dtypes.front())) continue;
    fail(call.location, fmt::format("'bitcast' needs types of one size, but got {} and {}",
                                    kernel_.name_of(from), kernel_.name_of(to)));
  }
  return {at(call.location).add(Opcode::bitcast, to, {value}).result(), call.location};
}

Operand Lowering::lower_present(const Expression& call) {
  require_arguments(call, 1);
  const Expression& subject = call.operands[0];
  int parameter = -1;
  if (subject.kind == Expression::Kind::name) {
    const Operand operand = lower_name(subject);
    if (const auto* tensor = std::get_if<TensorName>(&operand.what)) parameter = tensor->parameter;
    for (std::size_t i = 0; operand.value() != nullptr && i < kernel_.parameters.size(); ++i) {
      if (kernel_.parameters[i].value == *operand.value()) parameter = static_cast<int>(i);
    }
  }
  if (parameter < 0 || kernel_.parameters[parameter].kind == Parameter::Kind::scratch) {
    fail(subject.location, "'present' takes the name of one of the kernel's parameters");
  }
  Op& op = at(call.location).add(Opcode::present, DType::boolean);
  op.parameter = parameter;
  return {op.result(), call.location};
}

/// The callee's scope, with its type variables bound, if the arguments fit this overload.
std::optional<Scope> Lowering::match(const Definition& function, const syntax::Module& module,
                                     const Operands& arguments, bool default_literals) const {
  if (function.parameters.size() != arguments.size()) return std::nullopt;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const bool is_tensor = std::holds_alternative<TensorName>(arguments[i].what);
    if (is_tensor != takes_tensor(function.parameters[i])) return std::nullopt;
  }
  Scope callee(module);
  for (const auto& [name, allowed] : function.type_parameters) {
    Operands bound;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (function.parameters[i].type.text == name.text) bound.push_back(arguments[i]);
    }
    if (bound.empty()) fail(name.location, fmt::format("no parameter has type {}", name.text));
    Type type = common_type(bound, function.name.text);
    const auto is_literal = [](const Operand& operand) { return operand.literal() != nullptr; };
    if (!allowed.contains(DType::i64) && allowed.contains(DType::f64) &&
        std::all_of(bound.begin(), bound.end(), is_literal)) {
      type = DType::f64;
    }
    if (!allowed.contains(kernel_.possible_dtypes(type))) return std::nullopt;
    callee.define_type(name, type);
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (takes_tensor(function.parameters[i])) continue;
    const Type wanted = callee.type(function.parameters[i].type);
    const Type given = type_of(arguments[i]);
    if (given == wanted) continue;
    if (arguments[i].literal() == nullptr) return std::nullopt;
    DTypeSet reachable = given == DType::f64 ? floats : numbers;
    if (default_literals) reachable = {DType::f64};
    if (!reachable.contains(kernel_.possible_dtypes(wanted))) return std::nullopt;
  }
  return callee;
}

Lowering::Operands Lowering::call_function(const syntax::Module::Symbol& symbol,
                                           const Operands& arguments, const Expression& call) {
  // Literals prefer the overload that loses none of their digits.
  for (const bool default_literals : {true, false}) {
    for (const Definition* function : symbol.functions) {
      // Trying an overload is work too, and a file may hold thousands.
      ++size_;
      std::optional<Scope> callee = match(*function, *symbol.owner, arguments, default_literals);
      if (!callee) continue;
      if (std::find(active_.begin(), active_.end(), function) != active_.end()) {
        fail(call.location, fmt::format("'{}' calls itself; write a loop instead", call.name));
      }
      Operands results = inline_body(*function, std::move(*callee), arguments);
      for (Operand& result : results) result.location = call.location;
      return results;
    }
  }
  std::vector<std::string_view> given;
  std::vector<std::string> offered;
  for (const Operand& argument : arguments) {
    const bool is_tensor = std::holds_alternative<TensorName>(argument.what);
    given.push_back(is_tensor ? "tensor" : kernel_.name_of(type_of(argument)));
  }
  for (const Definition* function : symbol.functions) offered.push_back(heading_of(*function));
  fail(call.location, fmt::format("'{}' does not take ({})", call.name, fmt::join(given, ", ")),
       fmt::format("there is {}", fmt::join(offered, " and ")));
}

Lowering::Operands Lowering::inline_body(const Definition& function, Scope callee,
                                         const Operands& arguments) {
  active_.push_back(&function);
  Scope caller = std::exchange(scope_, std::move(callee));
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const syntax::Parameter& parameter = function.parameters[i];
    if (parameter.axes || parameter.default_value || parameter.is_constant || parameter.is_each ||
        parameter.is_written || parameter.is_optional) {
      fail(parameter.name.location, "a function's parameter has a name and a type, and no more",
           "the type of any tensor is 'tensor'");
    }
    Operand argument = arguments[i];
    if (!takes_tensor(parameter)) {
      argument.what = value_of(argument, scope_.type(parameter.type), "the argument");
    }
    define(parameter.name, argument);
  }
  lower(function.body);
  Operands results;
  if (!function.result_types.empty()) {
    results = lower_values(function.results, function.result_types.size());
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    results[i].what = value_of(results[i], scope_.type(function.result_types[i]), "the result");
  }
  scope_ = std::move(caller);
  active_.pop_back();
  return results;
}

void Lowering::check_function(const Definition& definition) {
  declare_type_variables(definition);
  Operands arguments;
  for (const syntax::Parameter& parameter : definition.parameters) {
    if (takes_tensor(parameter)) return;
    arguments.push_back({kernel_.new_value(scope_.type(parameter.type)), parameter.name.location});
  }
  inline_body(definition, scope_, arguments);
}

}  // namespace kiln::ir::lowering
