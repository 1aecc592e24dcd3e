#include "ir/syntax/parser.hpp"

#include <fmt/format.h>

#include "ir/syntax/expression_parser.hpp"

namespace kiln::ir::syntax {
namespace {

class Parser final : ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  File file() {
    File result;
    if (accept("language")) version();
    while (peek().kind != Token::Kind::end) {
      if (accept("import")) {
        result.imports.push_back(import_target());
      } else if (accept("const")) {
        const Name constant = name("a name");
        expect("=");
        result.constants.push_back({constant, expression()});
      } else if (at("fn")) {
        result.functions.push_back(definition());
      } else if (at("derivative")) {
        result.derivatives.push_back(definition());
      } else if (at("kernel")) {
        result.kernels.push_back(definition());
      } else if (!accept(";")) {
        expected("'kernel', 'fn', 'const' or 'import'");
      }
    }
    return result;
  }

 private:
  void version() {
    if (peek().kind != Token::Kind::number) expected("the language's version, such as 1");
    const Token number = advance();
    if (number.text == "1") return;
    fail(number.location, fmt::format("this file is in version {} of the language, but this Kiln "
                                      "reads only version 1; upgrade Kiln",
                                      number.text));
  }

  Import import_target() {
    if (peek().kind != Token::Kind::string) return {name("a library module or a quoted path")};
    const Token path = advance();
    return {{path.text, path.location}, true};
  }

  Definition definition() {
    const Token keyword = advance();
    const bool is_function = keyword.text != "kernel";
    Definition result{.name = name("a name"), .comment = keyword.comment};
    if (is_function || !accept("=")) return rest_of(std::move(result), is_function);
    expect("derivative");
    expect("(");
    result.primal = name("a kernel");
    expect(")");
    return result;
  }

  Definition anonymous_function(Location keyword) override {
    return rest_of({.name = {"fn", keyword}}, true);
  }

  /// All that follows a definition's name.
  Definition rest_of(Definition result, bool is_function) {
    if (accept("<")) {
      result.type_parameters = list_until(">", [&] { return type_parameter(is_function); });
    }
    expect("(");
    result.parameters = list_until(")", [&] { return parameter(is_function); });
    if (is_function && accept("->")) {
      const auto type = [&] { return name("a type"); };
      result.result_types = accept("(") ? list_until(")", type) : std::vector{type()};
    }
    if (is_function && accept("=>")) {
      result.results.push_back(expression());
      return result;
    }
    expect("{");
    result.body = statements();
    if (!result.result_types.empty() || (is_function && at("return"))) {
      expect("return");
      result.results = expressions();
      accept(";");
    }
    close_block();
    return result;
  }

  TypeParameter type_parameter(bool is_function) {
    TypeParameter result{name("a type variable")};
    expect(":");
    while (result.allowed == DTypeSet{} || accept("|")) {
      const std::optional<DTypeSet> set = dtype_set_named(peek().text);
      if (!set) expected("'float', 'int', 'number', 'any' or a dtype");
      result.allowed = result.allowed | *set;
      advance();
    }
    if (is_function && accept("=")) {
      result.for_literals = dtype_named(peek().text);
      if (!result.for_literals || !result.allowed.contains(*result.for_literals)) {
        expected("one of the type variable's dtypes");
      }
      advance();
    }
    return result;
  }

  Parameter parameter(bool is_function) {
    Parameter result{.is_constant = accept("const")};
    result.name = name("a parameter");
    result.type.location = result.name.location;
    if (!is_function || at(":")) parameter_type(result, is_function);
    result.is_optional = accept("?");
    if (accept("=")) result.default_value = expression();
    return result;
  }

  void parameter_type(Parameter& result, bool is_function) {
    expect(":");
    if (is_function && at("fn")) {
      result.type = {"fn", advance().location};
      return;
    }
    result.is_each = accept("each");
    if (peek_further().kind == Token::Kind::name && (at("inout") || at("out"))) {
      result.is_written = true;
      result.is_read = advance().text == "inout";
    }
    result.type = name("a type");
    if (accept("[")) result.axes = list_until("]", [&] { return axis(); });
  }

  Axis axis() {
    Axis result{.is_erased = accept("*")};
    result.is_constant = !result.is_erased && accept("const");
    result.size = primary();
    result.is_optional = !result.is_erased && accept("?");
    result.broadcasts = !result.is_erased && !result.is_optional && accept("|");
    if (result.broadcasts) expect("1");
    return result;
  }

  void close_block() {
    if (at("return")) {
      fail(peek().location, "'return' must be the last statement of a function that has a result",
           "give the result to a 'var' in each branch, and return that");
    }
    expect("}");
  }

  Statements block() {
    expect("{");
    Statements result = statements();
    close_block();
    return result;
  }

  Statements statements() {
    Statements result;
    while (!at("}") && !at("return") && peek().kind != Token::Kind::end) {
      if (!accept(";")) result.push_back(statement());
    }
    return result;
  }

  Statement statement() {
    const Nesting nesting = nest();
    const Location start = peek().location;
    if (at("let") || at("var")) return {start, declaration()};
    if (accept("if")) return {start, conditional()};
    if (accept("for")) return {start, loop()};
    if (accept_while()) return {start, While{expression(), block()}};
    if (accept("each")) return {start, each()};
    if (accept("grid")) return {start, grid()};
    if (accept("reduce")) return {start, reduce()};
    if (accept("scratch")) return {start, scratch()};
    if (accept("require")) return {start, report(Opcode::require)};
    if (accept("assert")) return {start, report(Opcode::assertion)};
    if (accept("print")) return {start, report(Opcode::print)};
    if (peek().kind != Token::Kind::name) expected("a statement");
    return {start, assignment()};
  }

  Declaration declaration() {
    Declaration result{.is_mutable = advance().text == "var"};
    while (result.names.empty() || accept(",")) result.names.push_back(name("a name"));
    if (accept(":")) result.type = name("a type");
    if (!result.is_mutable || at("=")) {
      expect("=");
      result.values = expressions();
    }
    return result;
  }

  Assignment assignment() {
    Assignment result;
    while (result.targets.empty() || accept(",")) result.targets.push_back(primary());
    const Expression& first = result.targets.front();
    const bool is_single = result.targets.size() == 1;
    if (is_single && first.kind == Expression::Kind::call) return {{}, std::move(result.targets)};
    if (is_single && (at("+=") || at("-=") || at("*=") || at("/="))) {
      const Opcode code = find_opcode(Notation::infix, advance().text.substr(0, 1))->code;
      Expression updated{.kind = Expression::Kind::operation, .code = code, .operands = {first}};
      updated.operands.push_back(expression());
      updated.location = since(first.location);
      result.values.push_back(std::move(updated));
    } else {
      expect("=");
      result.values = expressions();
    }
    return result;
  }

  If conditional() {
    If result{expression(), block()};
    if (accept("else")) result.otherwise = at("if") ? Statements{statement()} : block();
    return result;
  }

  For loop() {
    For result{name("the loop's index")};
    expect("in");
    result.first = expression();
    expect("..");
    result.end = expression();
    // `by` is not reserved, but nothing else can stand here.
    if (accept("by")) result.step = expression();
    result.body = block();
    return result;
  }

  Each each() {
    Each result{name("the element's index")};
    if (accept(",")) result.block_index = name("the block's index");
    expect("in");
    result.count = expression();
    if (result.block_index || at("by")) {
      expect("by");
      result.block_size = expression();
    }
    result.body = block();
    return result;
  }

  Grid grid() {
    Grid result;
    while (result.indices.empty() || accept(",")) {
      result.indices.push_back(name("a program's index"));
      expect("in");
      result.extents.push_back(expression());
    }
    while (accept(result.knobs.empty() ? "schedule" : ",")) {
      result.knobs.push_back(name("the name of a setting"));
      expect("=");
      result.settings.push_back(expression());
    }
    result.body = block();
    return result;
  }

  Reduce reduce() {
    const bool is_each = accept("each");
    Reduce result{.name = name("a name"), .is_each = is_each};
    expect("=");
    result.how = name("'sum', 'min', 'max', 'all' or 'any'");
    expect("(");
    result.value = expression();
    expect(")");
    return result;
  }

  Scratch scratch() {
    Scratch result{name("a name")};
    expect(":");
    result.type = name("a type");
    expect("[");
    result.is_erased = accept("*");
    result.extents = list_until("]", [&] { return expression(); });
    return result;
  }

  Report report(Opcode code) {
    Report result{code};
    if (code != Opcode::print) {
      result.condition = expression();
      if (code == Opcode::assertion && !at(",")) return result;
      expect(",");
    }
    if (peek().kind != Token::Kind::string) expected("a message in quotes");
    const Token format = advance();
    result.format = format.text;
    if (accept(",")) result.values = expressions();
    std::size_t holes = 0;
    for (std::size_t i = 0; i < format.text.size(); ++i) {
      if (format.text.substr(i).starts_with("{}")) ++holes;
    }
    if (holes != result.values.size()) {
      fail(format.location,
           fmt::format("the message has {} of '{{}}', but {} {} it", holes, result.values.size(),
                       result.values.size() == 1 ? "value follows" : "values follow"));
    }
    return result;
  }
};

}  // namespace

File parse_file(const SourceFile& file) { return Parser(file).file(); }

}  // namespace kiln::ir::syntax
