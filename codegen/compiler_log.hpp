#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "kiln/detail/text.hpp"

namespace kiln::codegen {

/// A compiler's log, fit to follow the first line of an error: each line is new and indented.
inline std::string indented(std::string_view log) {
  std::string text;
  while (!log.empty()) {
    const std::string_view line = log.substr(0, log.find('\n'));
    if (!line.empty()) text += "\n  " + detail::printable(line);
    log.remove_prefix(std::min(log.size(), line.size() + 1));
  }
  return text;
}

}  // namespace kiln::codegen
