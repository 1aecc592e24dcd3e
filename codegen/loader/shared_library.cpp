#include "codegen/loader/shared_library.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

namespace kiln::codegen {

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

}  // namespace kiln::codegen
