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

/// The tokens of the file, and then an `end`.
std::vector<Token> tokenize(const SourceFile& file);

}  // namespace kiln::ir::syntax
