#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "ir/source.hpp"

namespace kiln::ir::syntax {

struct Token {
  enum class Kind : std::uint8_t { name, number, string, symbol, end };

  Kind kind = Kind::end;
  /// A string's text is without its quotes. Keywords are symbols.
  std::string_view text;
  Location location;
  /// The comment lines that stand directly above the token.
  std::string_view comment;
};

bool is_keyword(std::string_view word);

class Lexer {
 public:
  explicit Lexer(const SourceFile& file);

  /// After the file's last token, an `end` each time.
  Token next();

 private:
  [[nodiscard]] Location here(std::size_t length) const;
  [[nodiscard]] char at(std::size_t i) const { return i < rest_.size() ? rest_[i] : '\0'; }
  Token take(Token::Kind kind, std::size_t length);
  /// Gives the comment that stands directly above what follows.
  std::string_view skip_space();
  Token scan();
  Token word();
  Token number();
  Token string();

  const SourceFile& file_;
  std::string_view rest_;
  std::uint32_t line_ = 1, line_of_last_token_ = 0;
};

/// The tokens of the file, and then an `end`.
std::vector<Token> tokenize(const SourceFile& file);

}  // namespace kiln::ir::syntax
