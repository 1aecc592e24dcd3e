// A path from a settings file, a container's environment or a program's text has met no shell.
#pragma once

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <string>

#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"

namespace kiln::detail {

/// Empty if the variable is unset, or the process is setuid.
inline std::string variable_value(const std::string& name) {
  const char* value = secure_getenv(name.c_str());
  return value != nullptr ? value : "";
}

/// Of the named user, or for an empty name of this one. Empty if there is none.
inline std::string home_folder(const std::string& user) {
  if (std::string home = variable_value("HOME"); user.empty() && !home.empty()) return home;
  std::array<char, 16384> text{};
  passwd record{};
  passwd* found = nullptr;
  if (user.empty()) {
    ::getpwuid_r(::geteuid(), &record, text.data(), text.size(), &found);
  } else {
    ::getpwnam_r(user.c_str(), &record, text.data(), text.size(), &found);
  }
  return found != nullptr ? found->pw_dir : "";
}

/// Expands a leading `~` or `~USER`, and each component that is `$NAME` or `${NAME}`. An unknown
/// user or variable stays as it is. Throws ArgumentError for `~` if there is no home folder.
inline std::filesystem::path expand_path(const std::filesystem::path& typed) {
  const std::string& text = typed.native();
  std::string expanded;
  for (std::size_t start = 0; start < text.size();) {
    const std::size_t slash = text.find('/', start);
    const std::string part = text.substr(start, slash - start);
    std::string value;
    if (start == 0 && part.starts_with('~')) {
      value = home_folder(part.substr(1));
      if (value.empty() && part == "~") {
        throw ArgumentError("cannot find '" + printable(text) +
                            "', since this user has no home folder; set HOME");
      }
    } else if (part.starts_with("${") && part.ends_with('}')) {
      value = variable_value(part.substr(2, part.size() - 3));
    } else if (part.starts_with('$')) {
      value = variable_value(part.substr(1));
    }
    expanded += value.empty() ? part : value;
    if (slash != std::string::npos) expanded += '/';
    start += part.size() + 1;
  }
  return expanded;
}

}  // namespace kiln::detail
