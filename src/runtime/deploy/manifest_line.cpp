#include "src/runtime/deploy/manifest_line.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"

namespace kiln::runtime::deploy {
namespace {

char take_escape(std::string_view& rest) {
  const std::string_view start = rest.substr(0, 3);
  unsigned char byte = 0;
  if (start.size() == 3 && start[0] == 'x' &&
      std::from_chars(start.begin() + 1, start.end(), byte, 16).ptr == start.end()) {
    rest.remove_prefix(3);
    return static_cast<char>(byte);
  }
  if (start.find_first_of("n\\\"") != 0) {
    throw Error(R"(after '\' write '\', '"', 'n', or 'x' and two hexadecimal digits)");
  }
  rest.remove_prefix(1);
  return start[0] == 'n' ? '\n' : start[0];
}

/// Takes what follows an opening `mark`, and the closing one. Only "..." has escapes.
std::string take_quoted(std::string_view& rest, char mark) {
  std::string text;
  while (!rest.empty()) {
    const char letter = rest[0];
    rest.remove_prefix(1);
    if (letter == mark) return text;
    text += letter == '\\' && mark == '"' ? take_escape(rest) : letter;
  }
  throw Error(fmt::format("a {} is not closed; was the line cut short?", mark));
}

}  // namespace

std::string recorded(std::string_view line) { return fmt::format("+ {};", line); }

std::string quoted_word(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    switch (letter) {
      case '\n': escaped += "\\n"; break;
      // Only a whole line may end with it.
      case ';': escaped += "\\x3b"; break;
      case '"':
      case '\\': escaped += '\\'; [[fallthrough]];
      default: escaped += letter;
    }
  }
  return '"' + detail::printable(escaped) + '"';
}

std::vector<std::string> split_words(std::string_view line) {
  std::vector<std::string> words;
  bool follows_space = true, joins = false, is_bracketed = false, has_bar = false;
  while (!line.empty() && !(follows_space && line[0] == '#')) {
    const char letter = line[0];
    line.remove_prefix(1);
    if (letter == ' ' || letter == '\t') {
      follows_space = true;
      continue;
    }
    if (letter == '=' && has_bar) throw Error("a '|' has no alternative after it");
    const bool is_joint = letter == '=' || letter == '|';
    if (words.empty() || (follows_space && !joins && !is_joint && !is_bracketed)) {
      words.emplace_back();
      has_bar = false;
    }
    has_bar |= letter == '|';
    follows_space = false;
    joins = is_joint;
    if (letter == '[' || letter == ']') is_bracketed = letter == '[';
    words.back() +=
        letter == '"' || letter == '\'' ? take_quoted(line, letter) : std::string{letter};
  }
  if (is_bracketed) throw Error("a [ is not closed; was the line cut short?");
  return words;
}

}  // namespace kiln::runtime::deploy
