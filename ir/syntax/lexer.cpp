#include "ir/syntax/lexer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "ir/limits.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::ir::syntax {
namespace {

using namespace std::string_view_literals;

constexpr std::array keywords{
    "and"sv,    "assert"sv,   "const"sv,   "each"sv,   "else"sv,  "false"sv,  "fn"sv,
    "for"sv,    "grid"sv,     "if"sv,      "import"sv, "in"sv,    "inf"sv,    "kernel"sv,
    "let"sv,    "nan"sv,      "not"sv,     "or"sv,     "print"sv, "reduce"sv, "require"sv,
    "return"sv, "schedule"sv, "scratch"sv, "true"sv,   "var"sv,   "where"sv};
static_assert(std::ranges::is_sorted(keywords));
constexpr std::array pairs{"->"sv, ".."sv, "=="sv, "!="sv, "<="sv, ">="sv, "<<"sv,
                           ">>"sv, "+="sv, "-="sv, "*="sv, "/="sv, "=>"sv};
constexpr std::string_view singles = "()[]{}<>,:;=?+-*/%&|^~.";

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

}  // namespace

bool is_keyword(std::string_view word) {
  const auto first = [](std::string_view keyword) { return keyword[0]; };
  return !word.empty() &&
         std::ranges::count(std::ranges::equal_range(keywords, word[0], {}, first), word) > 0;
}

Lexer::Lexer(const SourceFile& file) : file_(file), rest_(file.text) {
  if (rest_.starts_with("\xff\xfe") || rest_.starts_with("\xfe\xff")) {
    fail(here(0), "this file is UTF-16; save it as UTF-8");
  }
  if (rest_.starts_with("\xef\xbb\xbf")) rest_.remove_prefix(3);
}

Token Lexer::next() {
  const std::string_view comment = skip_space();
  Token token = scan();
  token.comment = comment;
  line_of_last_token_ = line_;
  return token;
}

Location Lexer::here(std::size_t length) const {
  return {&file_, static_cast<std::uint32_t>(file_.text.size() - rest_.size()),
          static_cast<std::uint32_t>(length), line_};
}

Token Lexer::take(Token::Kind kind, std::size_t length) {
  const Token token{kind, rest_.substr(0, length), here(length)};
  rest_.remove_prefix(length);
  return token;
}

std::string_view Lexer::skip_space() {
  std::string_view comment;
  int line_breaks = 0;
  while (!rest_.empty()) {
    if (rest_.starts_with("//")) {
      const char* start = comment.empty() ? rest_.data() : comment.data();
      rest_ = {std::ranges::find_if(rest_, [](char c) { return c == '\r' || c == '\n'; }),
               rest_.end()};
      // One that ends a line of code is about that line.
      if (line_ != line_of_last_token_) comment = {start, rest_.data()};
      line_breaks = 0;
    } else if (at(0) == '\n' || at(0) == '\r') {
      rest_.remove_prefix(rest_.starts_with("\r\n") ? 2 : 1);
      ++line_;
      if (++line_breaks > 1) comment = {};
    } else if (at(0) == ' ' || at(0) == '\t') {
      rest_.remove_prefix(1);
    } else {
      break;
    }
  }
  return comment;
}

Token Lexer::scan() {
  if (rest_.empty()) return take(Token::Kind::end, 0);
  if (is_letter(at(0))) return word();
  if (is_digit(at(0))) return number();
  if (at(0) == '"') return string();
  const auto is_here = [&](std::string_view pair) { return pair[0] == at(0) && pair[1] == at(1); };
  if (std::ranges::any_of(pairs, is_here)) return take(Token::Kind::symbol, 2);
  if (singles.find(at(0)) != std::string_view::npos) return take(Token::Kind::symbol, 1);
  const std::size_t length = std::max<std::size_t>(detail::printable_prefix(rest_), 1);
  std::string_view note;
  if (at(0) == '#') note = "a comment starts with //";
  if (at(0) == '!') note = "write 'not'";
  if (length > 1) note = "only comments and strings may hold characters beyond ASCII";
  fail(here(length),
       fmt::format("unexpected character '{}'", detail::printable(rest_.substr(0, length))), note);
}

Token Lexer::word() {
  std::size_t length = 0;
  while (is_letter(at(length)) || is_digit(at(length))) ++length;
  if (length > limits::name_bytes) {
    fail(here(length), fmt::format("a name may have at most {} characters", limits::name_bytes));
  }
  return take(is_keyword(rest_.substr(0, length)) ? Token::Kind::symbol : Token::Kind::name,
              length);
}

Token Lexer::number() {
  const std::string_view exponent = rest_.starts_with("0x") ? "pP" : "eE";
  std::size_t length = 1;
  for (;; ++length) {
    const char c = at(length);
    const bool is_point = c == '.' && at(length + 1) != '.';
    const bool is_sign =
        (c == '+' || c == '-') && exponent.find(at(length - 1)) != std::string_view::npos;
    if (!is_letter(c) && !is_digit(c) && !is_point && !is_sign) break;
  }
  return take(Token::Kind::number, length);
}

Token Lexer::string() {
  const std::size_t close = rest_.find_first_of("\"\r\n", 1);
  if (at(close) != '"') fail(here(1), "this string does not end on its line");
  Token token = take(Token::Kind::string, close + 1);
  token.text = token.text.substr(1, close - 1);
  return token;
}

std::vector<Token> tokenize(const SourceFile& file) {
  Lexer lexer(file);
  std::vector<Token> tokens;
  while (tokens.empty() || tokens.back().kind != Token::Kind::end) tokens.push_back(lexer.next());
  return tokens;
}

}  // namespace kiln::ir::syntax
