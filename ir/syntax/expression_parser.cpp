#include "ir/syntax/expression_parser.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <utility>

#include "ir/limits.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::ir::syntax {
namespace {

constexpr int tightest = 100;

const OpcodeInfo* operator_of(const Token& token, Notation notation) {
  // Most symbols are punctuation, which need not be looked up.
  const bool may_be_one = token.kind == Token::Kind::symbol &&
                          std::string_view("()[]{},").find(token.text[0]) == std::string_view::npos;
  return may_be_one ? find_opcode(notation, token.text) : nullptr;
}

}  // namespace

Nesting::Nesting(int& depth, int limit, Location where) : depth_(depth), limit_(limit) {
  deepen(where);
}

void Nesting::deepen(Location where) {
  if (depth_ >= limit_) {
    fail(where, fmt::format("this is nested more than {} levels deep", limit_),
         "each operator, call and 'else if' is a level; split it into several statements");
  }
  ++depth_;
  ++levels_;
}

Token ExpressionParser::advance() {
  last_ = next_.location;
  return std::exchange(next_, std::exchange(after_next_, lexer_.next()));
}

void ExpressionParser::expect(std::string_view text) {
  if (!accept(text)) expected(fmt::format("'{}'", text));
}

void ExpressionParser::expected(std::string_view what) const {
  const Token& token = peek();
  std::string found = fmt::format("'{}'", detail::printable(token.text.substr(0, 40)));
  if (token.kind == Token::Kind::end) found = "the end of the file";
  if (token.kind == Token::Kind::string) found = "a string";
  if (token.kind == Token::Kind::symbol && is_keyword(token.text)) found = "the keyword " + found;
  fail(token.location, fmt::format("expected {}, but found {}", what, found));
}

Name ExpressionParser::name(std::string_view what) {
  if (peek().kind != Token::Kind::name) expected(what);
  const Token token = advance();
  return {token.text, token.location};
}

bool ExpressionParser::accept_while() {
  if (!at("while")) return false;
  if (after_next_.kind != Token::Kind::symbol) return accept("while");
  constexpr std::array assigning{"=", "+=", "-=", "*=", "/=", ",", "[", "."};
  if (std::ranges::count(assigning, after_next_.text) > 0) return false;
  if (after_next_.text != "(") return accept("while");
  // No statement after a call starts as a block or the rest of a condition does.
  Lexer ahead = lexer_;
  Token token = ahead.next();
  for (int depth = 1; depth > 0 && token.kind != Token::Kind::end; token = ahead.next()) {
    if (token.kind != Token::Kind::symbol) continue;
    depth += (token.text == "(" ? 1 : 0) - (token.text == ")" ? 1 : 0);
  }
  const bool goes_on = token.kind == Token::Kind::symbol &&
                       (token.text == "{" || token.text == "[" || token.text == "." ||
                        operator_of(token, Notation::infix) != nullptr);
  return goes_on && accept("while");
}

Location ExpressionParser::since(Location first) const {
  first.length = last_.offset + last_.length - first.offset;
  return first;
}

Nesting ExpressionParser::nest() { return {depth_, limits::nesting, peek().location}; }

Expression ExpressionParser::expression(int lowest_precedence) {
  Nesting nesting = nest();
  const Location start = peek().location;
  Expression left = prefixed();
  bool compared = false;
  while (const OpcodeInfo* infix = operator_of(peek(), Notation::infix)) {
    if (infix->precedence < lowest_precedence) break;
    const Location where = advance().location;
    if (compared && is_comparison(infix->code)) {
      fail(where, "comparisons do not chain", "write a < b and b < c");
    }
    compared = is_comparison(infix->code);
    if ((infix->code == Opcode::bit_and && at("&")) || (infix->code == Opcode::bit_or && at("|"))) {
      fail(where, fmt::format("write '{}'", at("&") ? "and" : "or"));
    }
    nesting.deepen(where);
    Expression joined{.kind = Expression::Kind::operation, .code = infix->code};
    joined.operands.reserve(2);
    joined.operands.push_back(std::move(left));
    joined.operands.push_back(expression(infix->precedence + 1));
    joined.location = since(start);
    left = std::move(joined);
  }
  return left;
}

std::vector<Expression> ExpressionParser::expressions() {
  std::vector<Expression> result;
  while (result.empty() || accept(",")) result.push_back(expression());
  return result;
}

Expression ExpressionParser::prefixed() {
  const OpcodeInfo* prefix = operator_of(peek(), Notation::prefix);
  if (prefix == nullptr) return primary();
  const Location start = advance().location;
  Expression result{.kind = Expression::Kind::operation, .code = prefix->code};
  result.operands.push_back(expression(prefix->precedence > 0 ? prefix->precedence : tightest));
  result.location = since(start);
  return result;
}

Expression ExpressionParser::primary() {
  if (peek().kind == Token::Kind::number) return number();
  const Location start = peek().location;
  Expression result = atom();
  std::optional<Nesting> nesting;
  while (at(".") || at("(") || at("[")) {
    const std::string_view opening = advance().text;
    if (opening == "." || result.kind != Expression::Kind::name) {
      nesting ? nesting->deepen(start) : void(nesting.emplace(depth_, limits::nesting, start));
      const std::string_view last_name = result.name;
      result = {.name = last_name, .subject = std::make_shared<Expression>(std::move(result))};
    }
    if (opening == ".") {
      result.kind = Expression::Kind::field;
      result.name = name("a field").text;
    } else if (opening == "(") {
      arguments(result);
    } else {
      indices(result);
    }
    result.location = since(start);
  }
  return result;
}

Expression ExpressionParser::atom() {
  Expression result{.location = peek().location};
  if (accept("(")) {
    result = expression();
    expect(")");
  } else if (at("{") && peek_further().kind == Token::Kind::name) {
    result = record();
  } else if (accept("fn")) {
    result.kind = Expression::Kind::function;
    result.name = "fn";
    result.function = std::make_shared<Definition>(anonymous_function(result.location));
  } else if (at("true") || at("false")) {
    result.kind = Expression::Kind::boolean;
    result.literal = WideInt{advance().text == "true" ? 1 : 0};
  } else if (accept("inf")) {
    result.literal = std::numeric_limits<double>::infinity();
  } else if (accept("nan")) {
    result.literal = std::numeric_limits<double>::quiet_NaN();
  } else {
    result.kind = Expression::Kind::name;
    result.name = name("a value").text;
  }
  return result;
}

/// `value`, or `label = value`.
Expression ExpressionParser::labelled() {
  const bool has_label = peek().kind == Token::Kind::name && peek_further().text == "=" &&
                         peek_further().kind == Token::Kind::symbol;
  if (!has_label) return expression();
  const std::string_view label = advance().text;
  advance();
  Expression value = expression();
  value.label = label;
  return value;
}

Expression ExpressionParser::record() {
  Expression result{.kind = Expression::Kind::record, .location = advance().location};
  result.operands = list_until("}", [&] {
    Expression field = labelled();
    const bool names_itself =
        field.kind == Expression::Kind::name || field.kind == Expression::Kind::field;
    if (field.label.empty() && !names_itself)
      fail(field.location, "a field needs a name", "write it as: {name = value}");
    if (field.label.empty()) field.label = field.name;
    return field;
  });
  result.location = since(result.location);
  return result;
}

void ExpressionParser::arguments(Expression& call) {
  call.kind = Expression::Kind::call;
  bool are_named = false;
  call.operands = list_until(")", [&] {
    Expression argument = labelled();
    if (are_named && argument.label.empty())
      fail(argument.location, "an argument that follows a named one needs a name too");
    are_named = !argument.label.empty();
    return argument;
  });
}

void ExpressionParser::indices(Expression& access) {
  access.kind = Expression::Kind::index;
  std::optional<Expression> mask;
  access.operands = list_until("]", [&] {
    if (mask) expected("']'");
    Expression index = expression();
    if (accept("where")) mask = expression();
    return index;
  });
  access.is_masked = mask.has_value();
  if (mask) access.operands.push_back(std::move(*mask));
}

Expression ExpressionParser::number() {
  const Token token = advance();
  std::string text(token.text);
  std::erase(text, '_');
  const bool is_hex = text.starts_with("0x");
  if (text.find_first_of(is_hex ? ".pP" : ".eE") != std::string::npos) {
    const std::optional<double> value = parse_double(text);
    if (!value) fail(token.location, "this is not a number that f64 can hold");
    return {.location = token.location, .literal = *value};
  }
  std::uint64_t value = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data() + (is_hex ? 2 : 0), end, value, is_hex ? 16 : 10);
  if (parsed.ec != std::errc{} || parsed.ptr != end) {
    fail(token.location, "this is not an integer that 64 bits can hold");
  }
  return {.location = token.location, .literal = WideInt{value}};
}

}  // namespace kiln::ir::syntax
