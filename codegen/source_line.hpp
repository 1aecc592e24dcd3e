#pragma once

#include <algorithm>
#include <cctype>
#include <string>

#include "ir/source.hpp"

namespace kiln::codegen {

/// The name of a location's file as generated code may hold it: no folder, so that a binary does
/// not depend on where its text lay, and nothing that could end a string or a comment.
inline std::string file_label(ir::Location location) {
  if (location.file == nullptr) return "generated";
  std::string name = location.file->name.substr(location.file->name.rfind('/') + 1);
  const auto is_unsafe = [](unsigned char c) {
    return c >= 0x80 || (std::isalnum(c) == 0 && c != '.' && c != '-');
  };
  std::replace_if(name.begin(), name.end(), is_unsafe, '_');
  return name;
}

}  // namespace kiln::codegen
