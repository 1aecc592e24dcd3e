#include "codegen/loader/shared_library.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <algorithm>
#include <cstring>
#include <fstream>

namespace kiln::codegen {
namespace {

/// Those of the run path, LD_LIBRARY_PATH and the system, for a dlopen from this code.
std::vector<std::filesystem::path> library_folders() {
  static const char in_this_object = 0;
  Dl_info info{};
  void* self = nullptr;
  Dl_serinfo size{};
  if (dladdr1(&in_this_object, &info, &self, RTLD_DL_LINKMAP) == 0 ||
      dlinfo(self, RTLD_DI_SERINFOSIZE, &size) != 0) {
    return {};
  }
  std::vector<Dl_serinfo> buffer(size.dls_size / sizeof size + 1, size);
  if (dlinfo(self, RTLD_DI_SERINFO, buffer.data()) != 0) return {};
  std::vector<std::filesystem::path> folders(size.dls_cnt);
  const Dl_serpath* next = buffer[0].dls_serpath;
  for (std::filesystem::path& folder : folders) folder = next++->dls_name;
  return folders;
}

}  // namespace

SharedLibrary::SharedLibrary(const std::filesystem::path& name, int flags)
    : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | flags)), path_(name) {
  if (handle_ == nullptr) {
    const char* error = dlerror();
    error_ = error != nullptr ? error : "it is not loaded";
    return;
  }
  const link_map* map = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0) path_ = map->l_name;
}

void* SharedLibrary::find(const char* symbol) const {
  return handle_ != nullptr ? dlsym(handle_, symbol) : nullptr;
}

void* SharedLibrary::require(const char* symbol) const {
  void* address = find(symbol);
  if (address == nullptr) throw Unusable(fmt::format("has no function {}", symbol));
  return address;
}

std::vector<std::filesystem::path> loaded_libraries(std::string_view prefix) {
  std::vector<std::filesystem::path> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* found) {
        static_cast<decltype(paths)*>(found)->emplace_back(library->dlpi_name);
        return 0;
      },
      &paths);
  std::erase_if(paths, [&](const std::filesystem::path& path) {
    return !path.filename().native().starts_with(prefix);
  });
  return paths;
}

std::vector<std::filesystem::path> installed_libraries(std::string_view prefix) {
  std::vector<std::filesystem::path> paths;
  for (const std::filesystem::path& folder : library_folders()) {
    std::ranges::move(files_in(folder, prefix), std::back_inserter(paths));
  }
  // glibc has no call that lists the cache. In each of its formats, the paths are C strings.
  std::ifstream cache("/etc/ld.so.cache", std::ios::binary);
  for (std::string text; std::getline(cache, text, '\0');) {
    if (text.starts_with('/') && text.substr(text.rfind('/') + 1).starts_with(prefix)) {
      paths.emplace_back(text);
    }
  }
  return paths;
}

std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder,
                                            std::string_view prefix) {
  std::vector<std::filesystem::path> found;
  std::error_code error;
  for (std::filesystem::directory_iterator it(folder, error), end; !error && it != end;
       it.increment(error)) {
    if (it->path().filename().native().starts_with(prefix)) found.push_back(it->path());
  }
  std::ranges::sort(
      found, [](const auto& a, const auto& b) { return strverscmp(a.c_str(), b.c_str()) > 0; });
  return found;
}

}  // namespace kiln::codegen
