#include "codegen/loader/search.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "kiln/detail/text.hpp"

namespace kiln::codegen {
namespace {

namespace fs = std::filesystem;

/// Whether ld.so's complaint is about the library itself being absent, not one that it needs.
bool is_absent(const fs::path& name, const SharedLibrary& library) {
  std::error_code ignored;
  if (name.has_parent_path()) return !fs::exists(name, ignored);
  return library.error().starts_with(name.native() + ":");
}

bool add_if_new(std::vector<fs::path>& paths, const fs::path& path) {
  if (std::find(paths.begin(), paths.end(), path) != paths.end()) return false;
  paths.push_back(path);
  return true;
}

}  // namespace

bool Search::run(const fs::path& override_path, const Candidates& candidates, const Adopt& adopt) {
  override_ = override_path;
  if (!override_.empty()) return attempt(override_, adopt);
  const std::vector<fs::path> names = candidates();
  return std::any_of(names.begin(), names.end(),
                     [&](const fs::path& name) { return attempt(name, adopt); });
}

bool Search::attempt(const fs::path& name, const Adopt& adopt) {
  const SharedLibrary library(name, flags_);
  if (!library && is_absent(name, library)) {
    add_if_new(absent_, name);
    return false;
  }
  if (!add_if_new(seen_, library.path())) return false;
  try {
    if (!library)
      throw Unusable(fmt::format("does not load ({})", detail::printable(library.error())));
    adopt(library);
    return true;
  } catch (const Unusable& reason) {
    refused_.emplace_back(
        fmt::format("{} {}", detail::printable(library.path().native()), reason.what()),
        reason.fix());
    return false;
  }
}

std::string Search::failure() const {
  std::string text = fmt::format("{}: ", wanted_.consequence);
  text += refused_.empty() ? fmt::format("no {} was found", wanted_.noun) : refused_[0].what();
  for (std::size_t i = 1; i < refused_.size(); ++i) {
    text += fmt::format("\n  also: {}", refused_[i].what());
  }

  // Bare names share a line, since a search may try dozens.
  std::string bare_names;
  std::string paths;
  for (const fs::path& name : absent_) {
    const std::string shown = detail::printable(name.native());
    if (name.has_parent_path()) {
      paths += fmt::format("\n  not found: {}", shown);
    } else {
      bare_names += (bare_names.empty() ? "\n  not on the library search path: " : ", ") + shown;
    }
  }
  text += bare_names + paths;

  if (!refused_.empty() && !refused_[0].fix().empty()) {
    text += fmt::format("\n  fix: {}", refused_[0].fix());
  } else if (override_.empty()) {
    text += fmt::format("\n  fix: {}, or set {} to the library's path", wanted_.install,
                        wanted_.setting);
  }
  if (!override_.empty()) {
    text += fmt::format("\n  {} chose this file; correct it, or unset it to let Kiln search",
                        wanted_.setting);
  }
  return text;
}

}  // namespace kiln::codegen
