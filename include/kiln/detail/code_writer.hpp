// Writes indented lines of any language that has braces.
#pragma once

#include <fmt/format.h>

#include <iterator>
#include <string>
#include <string_view>
#include <utility>

namespace kiln::detail {

class CodeWriter {
 public:
  template <typename... Parts>
  void line(fmt::format_string<Parts...> format, Parts&&... parts) {
    write(format, fmt::make_format_args(parts...), "\n");
  }

  /// A line that ends in a brace, after which lines are indented until `close`.
  template <typename... Parts>
  void open(fmt::format_string<Parts...> format, Parts&&... parts) {
    write(format, fmt::make_format_args(parts...), " {\n");
    ++depth_;
  }

  void open() {
    line("{{");
    ++depth_;
  }

  void close(std::string_view after = {}) {
    --depth_;
    line("}}{}", after);
  }

  /// "} else {"
  void reopen(std::string_view heading) {
    --depth_;
    open("}} {}", heading);
  }

  /// Text as it is, with no indentation and no line break.
  void verbatim(std::string_view text) { text_ += text; }

  std::string take() { return std::exchange(text_, {}); }

 private:
  void write(fmt::string_view format, fmt::format_args parts, std::string_view ending) {
    text_.append(2 * depth_, ' ');
    fmt::vformat_to(std::back_inserter(text_), format, parts);
    text_ += ending;
  }

  std::string text_;
  std::size_t depth_ = 0;
};

}  // namespace kiln::detail
