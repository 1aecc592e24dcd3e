#include <fmt/format.h>

#include <algorithm>

#include "ir/lowering/lowering.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::ir::lowering {
namespace {

using syntax::Definition;

std::string heading_of(const Definition& function) {
  std::vector<std::string> variables;
  std::vector<std::string> types;
  for (const auto& [name, allowed, for_literals] : function.type_parameters) {
    variables.push_back(fmt::format("{}: {}", name.text, allowed.spelling()));
  }
  for (const syntax::Parameter& parameter : function.parameters) {
    std::string& type = types.emplace_back(parameter.type.text);
    if (parameter.axes) type += fmt::format("[{} axes]", parameter.axes->size());
    if (type.empty()) {
      type = parameter.name.text;
    } else if (parameter.is_optional || parameter.default_value) {
      type = fmt::format("{}: {}?", parameter.name.text, type);
    }
  }
  return fmt::format("{}{}({})", function.name.text,
                     variables.empty() ? "" : fmt::format("<{}>", fmt::join(variables, ", ")),
                     fmt::join(types, ", "));
}

bool may_be_left_out(const syntax::Parameter& parameter) {
  return parameter.is_optional || parameter.default_value;
}

/// Gives each parameter its argument, or else says why that cannot be done.
std::string arrange(const Definition& function, std::span<const Field> given,
                    std::vector<const Operand*>& arguments) {
  const std::vector<syntax::Parameter>& parameters = function.parameters;
  if (given.size() > parameters.size()) return "has too many arguments";
  arguments.assign(parameters.size(), nullptr);
  for (std::size_t i = 0; i < given.size(); ++i) {
    const std::string_view label = given[i].name;
    const auto name_of = [](const syntax::Parameter& parameter) { return parameter.name.text; };
    const std::size_t position =
        label.empty() ? i : std::ranges::find(parameters, label, name_of) - parameters.begin();
    if (position == parameters.size()) {
      std::vector<std::string> names;
      for (const syntax::Parameter& parameter : parameters) names.emplace_back(name_of(parameter));
      return fmt::format("has no parameter '{}'{}", label, detail::suggestion(label, names));
    }
    if (arguments[position] != nullptr) return fmt::format("is given '{}' twice", label);
    arguments[position] = &given[i].operand;
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (arguments[i] == nullptr && !may_be_left_out(parameters[i]))
      return fmt::format("needs an argument '{}'", parameters[i].name.text);
    // What a caller was not given, it does not give.
    if (arguments[i] != nullptr && arguments[i]->is_absent() && may_be_left_out(parameters[i]))
      arguments[i] = nullptr;
  }
  return {};
}

/// Whether it is the kind of thing that the parameter takes, whatever its type.
bool is_of_kind(const Operand& argument, const syntax::Parameter& parameter) {
  const std::string_view type = parameter.type.text;
  if (type.empty()) return true;
  if (type == "fn") return argument.function() != nullptr || argument.is_absent();
  if (type == "tensor") return argument.tensor() != nullptr || argument.is_absent();
  return parameter.axes ? argument.tensor() != nullptr : argument.is_number();
}

}  // namespace

bool Lowering::bind_type(const syntax::TypeParameter& variable, Match& match, Leeway leeway) const {
  const auto& [name, allowed, for_literals] = variable;
  const std::vector<syntax::Parameter>& parameters = match.function->parameters;
  bool is_used = false;
  std::optional<Type> type;
  Operands numbers_given;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].type.text != name.text) continue;
    is_used = true;
    const Operand* argument = match.arguments[i];
    if (argument != nullptr && argument->is_number()) numbers_given.push_back(*argument);
    if (argument != nullptr && argument->tensor() != nullptr && !type)
      type = kernel_.parameters[argument->tensor()->parameter].type;
  }
  if (!is_used) fail(name.location, fmt::format("no parameter has type {}", name.text));
  if (!type && numbers_given.empty()) type = for_literals.value_or(allowed.members().front());
  if (!type) {
    type = common_type(numbers_given, match.function->name.text);
    const auto is_literal = [](const Operand& operand) { return operand.literal() != nullptr; };
    if (std::ranges::all_of(numbers_given, is_literal)) {
      if (!allowed.contains(DType::i64) && allowed.contains(DType::f64)) type = DType::f64;
      if (for_literals) type = *for_literals;
    } else if (leeway == Leeway::untyped_values && type == DType::i64) {
      type = whole_or_real(numbers_given, allowed);
    }
  }
  match.scope.define_type(name, *type);
  return allowed.contains(kernel_.possible_dtypes(*type));
}

bool Lowering::fits_parameter(const Operand& argument, const syntax::Parameter& parameter,
                              const Scope& callee, Leeway leeway) const {
  const std::string_view kind = parameter.type.text;
  if (kind.empty() || kind == "fn" || kind == "tensor") return true;
  const Type wanted = callee.type(parameter.type);
  if (parameter.axes) {
    const Parameter& tensor = kernel_.parameters[argument.tensor()->parameter];
    const bool is_erased = !parameter.axes->empty() && parameter.axes->front().is_erased;
    return tensor.type == wanted && tensor.rank() == parameter.axes->size() &&
           tensor.is_erased == is_erased;
  }
  const Type given = type_of(argument);
  if (given == wanted) return true;
  DTypeSet reachable = given == DType::f64 ? reals : numbers;
  if (leeway == Leeway::lossless_literals) reachable = {DType::f64};
  if (argument.literal() == nullptr)
    reachable = leeway == Leeway::untyped_values ? argument.untyped.allowed : DTypeSet{};
  return reachable.contains(kernel_.possible_dtypes(wanted));
}

std::optional<Lowering::Match> Lowering::match(const Definition& function,
                                               const Overloads& overloads, const Call& call,
                                               Leeway leeway) const {
  const std::vector<syntax::Parameter>& parameters = function.parameters;
  // Most overloads differ in their length.
  const bool is_short = call.arguments.size() < parameters.size();
  if (is_short && std::ranges::none_of(parameters, may_be_left_out)) return std::nullopt;
  std::vector<const Operand*> arguments;
  if (!arrange(function, call.arguments, arguments).empty()) return std::nullopt;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (arguments[i] != nullptr && !is_of_kind(*arguments[i], parameters[i])) return std::nullopt;
  }
  Match result{&function, Scope(*overloads.module, overloads.captured), std::move(arguments)};
  for (const syntax::TypeParameter& variable : function.type_parameters) {
    if (!bind_type(variable, result, leeway)) return std::nullopt;
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Operand* argument = result.arguments[i];
    if (argument != nullptr && !fits_parameter(*argument, parameters[i], result.scope, leeway))
      return std::nullopt;
  }
  return result;
}

Lowering::Match Lowering::choose_overload(const Overloads& overloads, const Call& call) {
  for (const Leeway leeway :
       {Leeway::lossless_literals, Leeway::literals, Leeway::untyped_values}) {
    for (const Definition* function : overloads.definitions) {
      // Trying an overload is work too, and a file may hold thousands.
      size_ += 1 + function->parameters.size() / 16 * call.arguments.size();
      if (std::optional<Match> found = match(*function, overloads, call, leeway))
        return std::move(*found);
    }
  }
  refuse_call(overloads, call);
}

void Lowering::refuse_call(const Overloads& overloads, const Call& call) const {
  std::vector<std::string> offered;
  offered.reserve(overloads.definitions.size());
  for (const Definition* function : overloads.definitions) offered.push_back(heading_of(*function));
  const std::string note = fmt::format("there is {}", fmt::join(offered, " and "));
  std::vector<const Operand*> arguments;
  if (overloads.definitions.size() == 1) {
    const std::string problem = arrange(*overloads.definitions[0], call.arguments, arguments);
    if (!problem.empty()) fail(call.location, fmt::format("'{}' {}", call.name, problem), note);
  }
  std::vector<std::string> given;
  for (const auto& [label, operand] : call.arguments) {
    if (operand.is_absent() && label.empty()) refuse(operand, {});
    std::string text = describe(operand);
    if (operand.tensor() != nullptr && note.find(" axes]") != std::string::npos) {
      const Parameter& tensor = kernel_.parameters[operand.tensor()->parameter];
      text = fmt::format("{}[{} axes]", kernel_.name_of(tensor.type), tensor.rank());
    }
    given.push_back(label.empty() ? text : fmt::format("{}: {}", label, text));
  }
  fail(call.location, fmt::format("'{}' does not take ({})", call.name, fmt::join(given, ", ")),
       note);
}

}  // namespace kiln::ir::lowering
