#include "codegen/cuda/nvrtc_search.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "codegen/loader/shared_library.hpp"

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
  const char* value = secure_getenv(variable);
  return value != nullptr && *value != '\0' ? Paths{value} : Paths{};
}

/// What `folder` holds under names that start with `prefix`, the highest version first.
Paths children(const fs::path& folder, std::string_view prefix) {
  Paths found;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    if (it->path().filename().native().starts_with(prefix)) found.push_back(it->path());
  }
  std::sort(found.begin(), found.end(), [](const fs::path& a, const fs::path& b) {
    return strverscmp(a.c_str(), b.c_str()) > 0;
  });
  return found;
}

Paths toolkit_folders() {
  Paths roots = named_by("CUDA_HOME");
  append(roots, named_by("CUDA_PATH"));
  roots.emplace_back("/usr/local/cuda");
  append(roots, children("/usr/local", "cuda-"));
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
    for (const fs::path& python : children(prefix / "lib", "python3")) {
      append(folders, children(python, "site-packages"));
      append(folders, children(python, "dist-packages"));
    }
  }
  return folders;
}

Paths places_of(const Release& release, const Paths& toolkits, const Paths& sites) {
  const std::string file = fmt::format("libnvrtc.so.{}", release.major);
  Paths paths{file};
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
