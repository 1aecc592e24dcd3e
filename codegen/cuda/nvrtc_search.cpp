#include "codegen/cuda/nvrtc_search.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <string_view>

#include "codegen/loader/shared_library.hpp"
#include "kiln/detail/path.hpp"

namespace kiln::codegen {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

struct Release {
  int major;
  std::string_view wheel_folder;
};

constexpr std::array<Release, 2> releases{{{13, "nvidia/cu13/lib"}, {12, "nvidia/cuda_nvrtc/lib"}}};

void append(Paths& paths, const Paths& more) {
  paths.insert(paths.end(), more.begin(), more.end());
}

/// The folder that a variable names, if it is set and the process is not setuid.
Paths named_by(const char* variable) {
  const std::string value = detail::variable_value(variable);
  return value.empty() ? Paths{} : Paths{detail::expand_path(value)};
}

Paths toolkit_folders() {
  Paths roots = named_by("CUDA_HOME");
  append(roots, named_by("CUDA_PATH"));
  roots.emplace_back("/usr/local/cuda");
  append(roots, files_in("/usr/local", "cuda-"));
  Paths folders;
  for (const fs::path& root : roots) {
    std::error_code ignored;
    folders.push_back(root / (fs::exists(root / "lib64", ignored) ? "lib64" : "lib"));
  }
  return folders;
}

/// A folder that nobody named may be under /tmp, where any user could have planted a library.
bool is_trusted(const fs::path& folder) {
  struct stat status{};
  return lstat(folder.c_str(), &status) == 0 && (status.st_uid == geteuid() || status.st_uid == 0);
}

/// The site-packages that holds Kiln's own Python package, when this code is part of one.
Paths own_site_packages() {
  Dl_info self{};
  if (dladdr(releases.data(), &self) == 0) return {};
  for (fs::path folder = self.dli_fname; folder.has_relative_path();
       folder = folder.parent_path()) {
    if (is_trusted(folder / "nvidia")) return {folder};
  }
  return {};
}

Paths venvs_above_executable() {
  Paths found;
  std::error_code ignored;
  for (fs::path folder = fs::read_symlink("/proc/self/exe", ignored).parent_path();
       folder.has_relative_path(); folder = folder.parent_path()) {
    if (is_trusted(folder / ".venv")) found.push_back(folder / ".venv");
  }
  return found;
}

Paths site_packages() {
  Paths prefixes = named_by("VIRTUAL_ENV");
  append(prefixes, named_by("CONDA_PREFIX"));
  for (const fs::path& home : named_by("HOME")) prefixes.push_back(home / ".local");
  append(prefixes, {"/usr/local", "/usr"});
  append(prefixes, venvs_above_executable());

  Paths folders = own_site_packages();
  for (const fs::path& prefix : prefixes) {
    for (const fs::path& python : files_in(prefix / "lib", "python3")) {
      append(folders, files_in(python, "site-packages"));
      append(folders, files_in(python, "dist-packages"));
    }
  }
  return folders;
}

Paths places_of(const Release& release, const Paths& toolkits, const Paths& sites) {
  const std::string file = fmt::format("libnvrtc.so.{}", release.major);
  Paths paths{file};
  // Once a library of this name is loaded, the bare name finds only that one.
  if (!loaded_libraries(file).empty()) append(paths, installed_libraries(file));
  for (const fs::path& toolkit : toolkits) paths.push_back(toolkit / file);
  for (const fs::path& site : sites) paths.push_back(site / release.wheel_folder / file);
  for (const fs::path& conda : named_by("CONDA_PREFIX")) paths.push_back(conda / "lib" / file);
  if (const fs::path hint = KILN_NVRTC_HINT; !hint.empty()) paths.push_back(hint / file);
  return paths;
}

}  // namespace

Paths nvrtc_candidates(int driver_version) {
  const Paths toolkits = toolkit_folders();
  const Paths sites = site_packages();
  Paths suitable = loaded_libraries("libnvrtc.so");
  Paths too_new;
  for (const Release& release : releases) {
    const bool suits = driver_version == 0 || release.major <= driver_version / 1000;
    append(suits ? suitable : too_new, places_of(release, toolkits, sites));
  }
  append(suitable, too_new);
  return suitable;
}

}  // namespace kiln::codegen
