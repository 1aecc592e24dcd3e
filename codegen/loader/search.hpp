#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/loader/shared_library.hpp"

namespace kiln::codegen {

/// The words for a search that fails.
struct Wanted {
  /// Such as "cannot use a GPU".
  std::string_view consequence;
  /// Such as "NVIDIA driver".
  std::string_view noun;
  /// The variable that overrides the search.
  std::string_view setting;
  /// How to install the library.
  std::string install;
};

/// Looks for a library, and keeps an account of it for the user.
class Search {
 public:
  using Candidates = std::function<std::vector<std::filesystem::path>()>;
  /// Takes the library, or throws Unusable.
  using Adopt = std::function<void(const SharedLibrary&)>;

  explicit Search(Wanted wanted, int dlopen_flags = 0)
      : wanted_(std::move(wanted)), flags_(dlopen_flags) {}

  /// Offers each candidate to `adopt` until it takes one. An override is the only candidate:
  /// falling back would hide the user's mistake.
  [[nodiscard]] bool run(const std::filesystem::path& override_path, const Candidates& candidates,
                         const Adopt& adopt);

  /// The cause on the first line, then all that was tried, then the fix.
  [[nodiscard]] std::string failure() const;

 private:
  bool attempt(const std::filesystem::path& name, const Adopt& adopt);

  Wanted wanted_;
  int flags_;
  std::filesystem::path override_;
  std::vector<std::filesystem::path> absent_, seen_;
  /// Each message starts with the library's path.
  std::vector<Unusable> refused_;
};

}  // namespace kiln::codegen
