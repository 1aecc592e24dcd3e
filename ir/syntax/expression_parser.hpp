// The token stream, and the part of the grammar that reads expressions from it.
#pragma once

#include <string_view>
#include <vector>

#include "ir/syntax/lexer.hpp"
#include "ir/syntax/tree.hpp"

namespace kiln::ir::syntax {

/// Counts one level of nesting for as long as it lives, and refuses too many.
class Nesting {
 public:
  Nesting(int& depth, int limit, Location where);
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { depth_ -= levels_; }

  void deepen(Location where);

 private:
  int& depth_;
  int limit_;
  int levels_ = 0;
};

class ExpressionParser {
 public:
  explicit ExpressionParser(const SourceFile& file)
      : lexer_(file), next_(lexer_.next()), after_next_(lexer_.next()) {}

  ExpressionParser(const ExpressionParser&) = delete;
  ExpressionParser& operator=(const ExpressionParser&) = delete;
  virtual ~ExpressionParser() = default;

 protected:
  [[nodiscard]] const Token& peek() const { return next_; }
  [[nodiscard]] const Token& peek_further() const { return after_next_; }
  Token advance();
  /// Whether the next token is this symbol or word.
  [[nodiscard]] bool at(std::string_view text) const {
    return next_.text == text && next_.kind != Token::Kind::string;
  }
  bool accept(std::string_view text) {
    if (!at(text)) return false;
    advance();
    return true;
  }
  /// Takes a `while` that opens a loop. The word is not reserved, so it may also be a name that a
  /// statement assigns or calls.
  bool accept_while();
  void expect(std::string_view text);
  [[noreturn]] void expected(std::string_view what) const;
  Name name(std::string_view what);
  /// From the start of `first` to the end of the last token read.
  [[nodiscard]] Location since(Location first) const;
  [[nodiscard]] Nesting nest();

  /// Items up to `close`, with commas between them and perhaps one after.
  template <typename Parse>
  auto list_until(std::string_view close, const Parse& parse) {
    std::vector<decltype(parse())> items;
    while (!at(close)) {
      items.push_back(parse());
      if (!accept(",")) break;
    }
    expect(close);
    return items;
  }

  Expression expression(int lowest_precedence = 1);
  std::vector<Expression> expressions();
  Expression primary();
  /// What follows the `fn` of a function without a name.
  virtual Definition anonymous_function(Location keyword) = 0;

 private:
  Expression atom();
  Expression labelled();
  Expression record();
  void arguments(Expression& call);
  void indices(Expression& access);
  Expression prefixed();
  Expression number();

  Lexer lexer_;
  Token next_, after_next_;
  Location last_;
  int depth_ = 0;
};

}  // namespace kiln::ir::syntax
