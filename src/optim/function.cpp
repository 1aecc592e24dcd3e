#include "src/optim/function.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <set>

#include "ir/parse.hpp"
#include "ir/syntax/lexer.hpp"
#include "ir/syntax/parser.hpp"
#include "kiln/detail/internal_error.hpp"
#include "kiln/error.hpp"
#include "src/kernels/library.hpp"
#include "src/runtime/cpu/float_environment.hpp"

namespace kiln::optim {
namespace {

/// `element` is the type of the gradient, the weight and the state.
Function::Role role_of(const ir::syntax::Parameter& parameter, bool is_first,
                       std::string_view element) {
  const std::string_view name = parameter.name.text;
  const std::string_view type = parameter.type.text;
  const auto require_type = [&](std::string_view wanted, std::string_view meaning) {
    if (type == wanted) return;
    ir::fail(parameter.type.location,
             fmt::format("'{}' is {}, so it must be {}", name, meaning, wanted));
  };
  if (is_first || name == "param") {
    require_type(element, is_first ? "the gradient" : "the weight");
    return is_first ? Function::Role::gradient : Function::Role::param;
  }
  if (name == "step") {
    require_type("i64", "the step's number");
    return Function::Role::step;
  }
  if (name == "size" && type == "i64") return Function::Role::size;
  if (name == "count" || name == "mask") {
    ir::fail(parameter.name.location, fmt::format("a rule cannot have a parameter '{}'", name),
             "that name is reserved; 'step: i64' counts steps from 1");
  }
  if (type == element) return Function::Role::state;
  if (type == "bool") return Function::Role::flag;
  require_type("f64", "neither state, which is f32, nor a bool");
  return Function::Role::number;
}

/// A parameter is a sum if the file has a function for its terms.
std::optional<Function::Term> term_of(const ir::syntax::File& file, const std::string& sum,
                                      bool is_library) {
  static constexpr auto prefixes =
      std::to_array<std::pair<std::string_view, Extent>>({{"sum_of_", Extent::member},
                                                          {"row_sum_of_", Extent::row},
                                                          {"column_sum_of_", Extent::column},
                                                          {"factor_of_", Extent::factor},
                                                          {"orthogonal_of_", Extent::orthogonal}});
  for (const auto& [prefix, extent] : std::span(prefixes).first(is_library ? 5 : 3)) {
    for (const ir::syntax::Definition& definition : file.functions) {
      if (definition.name.text == fmt::format("{}{}", prefix, sum))
        return Function::Term{sum, extent, std::string(definition.name.text)};
    }
  }
  return std::nullopt;
}

void add_parameters(const Function& rule, const ir::syntax::Definition& definition,
                    Function::Term& term) {
  for (const ir::syntax::Parameter& parameter : definition.parameters) {
    const auto own =
        std::ranges::find(rule.parameters, parameter.name.text, &Function::Parameter::name);
    const auto sum = std::ranges::find(rule.terms, parameter.name.text, &Function::Term::sum);
    if (own == rule.parameters.end() || (sum != rule.terms.end() && &*sum >= &term)) {
      ir::fail(parameter.name.location,
               fmt::format("the terms of '{}' cannot take '{}'", term.sum, parameter.name.text),
               fmt::format("they may take the parameters of '{}' by their names, and of its sums "
                           "those that come before their own",
                           rule.name));
    }
    term.parameters.push_back(*own);
  }
}

const ir::syntax::Definition& definition_of(const ir::syntax::File& file, std::string_view name) {
  for (const ir::syntax::Definition& definition : file.functions) {
    if (definition.name.text == name) return definition;
  }
  throw detail::InternalError("no such function in a rule's file");
}

Function function_of(const ir::syntax::File& file, const ir::syntax::Definition& definition,
                     std::string_view element) {
  Function function{std::string(definition.name.text)};
  std::size_t results = 1;
  for (const ir::syntax::Parameter& parameter : definition.parameters) {
    const std::string name(parameter.name.text);
    // The library's sums may be records, which have no type.
    Function::Role role = parameter.type.text.empty() && element == "W"
                              ? Function::Role::state
                              : role_of(parameter, function.parameters.empty(), element);
    if (auto term = term_of(file, name, element == "W"); term && role == Function::Role::state) {
      role = Function::Role::sum;
      function.terms.push_back(std::move(*term));
    }
    function.parameters.push_back({name, role});
    results += role == Function::Role::state ? 1 : 0;
  }
  for (Function::Term& term : function.terms)
    add_parameters(function, definition_of(file, term.name), term);
  if (function.parameters.empty()) {
    ir::fail(definition.name.location, "a rule's first parameter must be the gradient, an f32");
  }
  const auto is_element = [&](const ir::syntax::Name& type) { return type.text == element; };
  if (definition.result_types.size() != results ||
      !std::ranges::all_of(definition.result_types, is_element)) {
    ir::fail(definition.name.location,
             fmt::format("this rule must return {} f32: the update, then each state", results),
             "every f32 parameter but the gradient and 'param' is state; a hyper-parameter is f64");
  }
  return function;
}

}  // namespace

bool Function::takes(Role role) const {
  return std::ranges::find(parameters, role, &Parameter::role) != parameters.end();
}

Function library_function(std::string_view name) {
  const ir::SourceFile source{"_rule_functions.kiln",
                              std::string(kernels::module_text("_rule_functions").value_or(""))};
  const ir::syntax::File file = ir::syntax::parse_file(source);
  return function_of(file, definition_of(file, name), "W");
}

Function custom_function(std::string_view text) {
  const runtime::cpu::FloatEnvironment ieee;
  const ir::SourceFile source{"<rule>", std::string(text)};
  ir::parse_text(source, kernels::module_text);
  const ir::syntax::File file = ir::syntax::parse_file(source);
  if (file.functions.empty() || !file.kernels.empty()) {
    throw CompileError("a rule's text must hold a function, and no kernel");
  }
  if (const ir::syntax::Name& name = file.functions.back().name; name.text == "schedule_free") {
    ir::fail(name.location, "a custom rule cannot be named 'schedule_free'",
             "the parameters for evaluation are found by that name");
  }
  Function function = function_of(file, file.functions.back(), "f32");
  function.text = text;
  return function;
}

std::string with_prefix(const std::string& text, std::string_view prefix) {
  const ir::SourceFile source{"<rule>", text};
  const ir::syntax::File file = ir::syntax::parse_file(source);
  std::set<std::string_view> defined;
  for (const ir::syntax::Definition& function : file.functions) defined.insert(function.name.text);
  for (const ir::syntax::Constant& constant : file.constants) defined.insert(constant.name.text);

  const std::vector<ir::syntax::Token> tokens = ir::syntax::tokenize(source);
  std::string result;
  // Only a file's first words can be its version, and this text will follow another.
  std::size_t copied = tokens[0].text == "language" ? tokens[2].location.offset : 0;
  std::string_view previous;
  for (const ir::syntax::Token& token : std::span(tokens).subspan(copied > 0 ? 2 : 0)) {
    if (token.kind == ir::syntax::Token::Kind::name && previous != "import" &&
        defined.contains(token.text)) {
      result.append(text, copied, token.location.offset - copied).append(prefix);
      copied = token.location.offset;
    }
    previous = token.text;
  }
  return result.append(text, copied);
}

std::string widened(const std::string& text) {
  const ir::SourceFile source{"<rule>", text};
  const std::vector<ir::syntax::Token> tokens = ir::syntax::tokenize(source);
  const auto relates_types = [](const ir::syntax::Token& token) {
    return token.text == "|" || token.text == "==" || token.text == "!=";
  };
  std::string result = text;
  for (std::size_t i = 1; i + 1 < tokens.size(); ++i) {
    if (tokens[i].kind != ir::syntax::Token::Kind::name || tokens[i].text != "f32") continue;
    const bool is_cast = tokens[i + 1].text == "(";
    if (is_cast || !(relates_types(tokens[i - 1]) || relates_types(tokens[i + 1])))
      result.replace(tokens[i].location.offset, 3, "f64");
  }
  return result;
}

}  // namespace kiln::optim
