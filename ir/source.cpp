#include "ir/source.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"

namespace kiln::ir {
namespace {

// A generated file may be one long line.
constexpr std::size_t context_bytes = 100;

std::size_t characters(std::string_view text) {
  return std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xc0) != 0x80; });
}

std::string_view text_before(Location where) {
  std::string_view text = std::string_view(where.file->text).substr(0, where.offset);
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  return text.substr(text.find_last_of("\r\n") + 1);
}

std::string shown(std::string_view text) {
  std::string spaced(text);
  std::replace(spaced.begin(), spaced.end(), '\t', ' ');
  return detail::printable(spaced);
}

}  // namespace

std::size_t Location::column() const { return characters(text_before(*this)) + 1; }

std::string Location::to_string() const {
  if (file == nullptr) return "<generated>";
  return fmt::format("{}:{}:{}", detail::printable(file->name), line, column());
}

std::string diagnostic(Location where, std::string_view message, std::string_view note,
                       std::string_view severity) {
  std::string result = fmt::format("{}: {}{}", where.to_string(), severity, message);
  if (where.file != nullptr) {
    std::string_view before = text_before(where);
    before.remove_prefix(before.size() - std::min(before.size(), context_bytes));
    std::string_view after = std::string_view(where.file->text).substr(where.offset, context_bytes);
    after = after.substr(0, after.find_first_of("\r\n"));
    const std::size_t width = std::max<std::size_t>(characters(after.substr(0, where.length)), 1);
    result += fmt::format("\n{:5} | {}{}\n      | {}^{}", where.line, shown(before), shown(after),
                          std::string(characters(shown(before)), ' '), std::string(width - 1, '~'));
  }
  if (!note.empty()) result += fmt::format("\nnote: {}", note);
  return result;
}

void fail(Location where, std::string_view message, std::string_view note) {
  throw CompileError(diagnostic(where, message, note));
}

}  // namespace kiln::ir
