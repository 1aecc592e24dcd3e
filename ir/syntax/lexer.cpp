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
constexpr std::array pairs{"->"sv, ".."sv, "=="sv, "!="sv, "<="sv, ">="sv,
                           "<<"sv, ">>"sv, "+="sv, "-="sv, "*="sv, "/="sv};
constexpr std::string_view singles = "()[]{}<>,:;=?+-*/%&|^~";

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

class Lexer {
 public:
  explicit Lexer(const SourceFile& file) : file_(file), rest_(file.text) {
    if (rest_.starts_with("\xff\xfe") || rest_.starts_with("\xfe\xff")) {
      fail(here(0), "this file is UTF-16; save it as UTF-8");
    }
    if (rest_.starts_with("\xef\xbb\xbf")) rest_.remove_prefix(3);
  }

  Token next() {
    const std::string_view comment = skip_space();
    Token token = scan();
    token.comment = comment;
    line_of_last_token_ = line_;
    return token;
  }

 private:
  [[nodiscard]] Location here(std::size_t length) const {
    return {&file_, static_cast<std::uint32_t>(file_.text.size() - rest_.size()),
            static_cast<std::uint32_t>(length), line_};
  }

  [[nodiscard]] char at(std::size_t i) const { return i < rest_.size() ? rest_[i] : '\0'; }

  Token take(Token::Kind kind, std::size_t length) {
    const Token token{kind, rest_.substr(0, length), here(length)};
    rest_.remove_prefix(length);
    return token;
  }

  std::string_view skip_space() {
    std::string_view comment;
    int line_breaks = 0;
    while (!rest_.empty()) {
      if (rest_.starts_with("//")) {
        const char* start = comment.empty() ? rest_.data() : comment.data();
        rest_.remove_prefix(std::min(rest_.find_first_of("\r\n"), rest_.size()));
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

  Token scan() {
    if (rest_.empty()) return take(Token::Kind::end, 0);
    if (is_letter(at(0))) return word();
    if (is_digit(at(0))) return number();
    if (at(0) == '"') return string();
    if (std::find(pairs.begin(), pairs.end(), rest_.substr(0, 2)) != pairs.end()) {
      return take(Token::Kind::symbol, 2);
    }
    if (singles.find(at(0)) != std::string_view::npos) return take(Token::Kind::symbol, 1);
    const std::size_t length = std::max<std::size_t>(detail::printable_prefix(rest_), 1);
    std::string_view note;
    if (at(0) == '#') note = "a comment starts with //";
    if (at(0) == '!') note = "write 'not'";
    if (length > 1) note = "only comments and strings may hold characters beyond ASCII";
    fail(here(length),
         fmt::format("unexpected character '{}'", detail::printable(rest_.substr(0, length))),
         note);
  }

  Token word() {
    std::size_t length = 0;
    while (is_letter(at(length)) || is_digit(at(length))) ++length;
    if (length > limits::name_bytes) {
      fail(here(length), fmt::format("a name may have at most {} characters", limits::name_bytes));
    }
    return take(is_keyword(rest_.substr(0, length)) ? Token::Kind::symbol : Token::Kind::name,
                length);
  }

  Token number() {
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

  Token string() {
    const std::size_t close = rest_.find_first_of("\"\r\n", 1);
    if (at(close) != '"') fail(here(1), "this string does not end on its line");
    Token token = take(Token::Kind::string, close + 1);
    token.text = token.text.substr(1, close - 1);
    return token;
  }

  const SourceFile& file_;
  std::string_view rest_;
  std::uint32_t line_ = 1, line_of_last_token_ = 0;
};

}  // namespace

bool is_keyword(std::string_view word) {
  return std::binary_search(keywords.begin(), keywords.end(), word);
}

std::vector<Token> tokenize(const SourceFile& file) {
  Lexer lexer(file);
  std::vector<Token> tokens;
  while (tokens.empty() || tokens.back().kind != Token::Kind::end) tokens.push_back(lexer.next());
  return tokens;
}

}  // namespace kiln::ir::syntax
