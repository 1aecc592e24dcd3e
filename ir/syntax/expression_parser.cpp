#include "ir/syntax/expression_parser.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <limits>

#include "ir/limits.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::ir::syntax {
namespace {

constexpr int tightest = 100;

const OpcodeInfo* operator_of(const Token& token, Notation notation) {
  return token.kind == Token::Kind::symbol ? find_opcode(notation, token.text) : nullptr;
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

const Token& ExpressionParser::peek(std::size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::advance() {
  const Token& token = peek();
  if (token.kind != Token::Kind::end) ++position_;
  return token;
}

bool ExpressionParser::at(std::string_view text) const {
  return peek().kind != Token::Kind::string && peek().text == text;
}

bool ExpressionParser::accept(std::string_view text) {
  if (!at(text)) return false;
  advance();
  return true;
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
  const Token& token = advance();
  return {token.text, token.location};
}

Location ExpressionParser::since(Location first) const {
  const Location last = tokens_[position_ - 1].location;
  first.length = last.offset + last.length - first.offset;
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
  Expression result{.location = peek().location};
  if (accept("(")) {
    result = expression();
    expect(")");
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
    if (at("(") || at("[")) {
      const bool is_call = advance().text == "(";
      result.kind = is_call ? Expression::Kind::call : Expression::Kind::index;
      std::optional<Expression> mask;
      result.operands = list_until(is_call ? ")" : "]", [&] {
        if (mask) expected("']'");
        Expression operand = expression();
        if (!is_call && accept("where")) mask = expression();
        return operand;
      });
      result.is_masked = mask.has_value();
      if (mask) result.operands.push_back(std::move(*mask));
      result.location = since(result.location);
    }
  }
  return result;
}

Expression ExpressionParser::number() {
  const Token& token = advance();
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
