#include "src/runtime/cuda/driver_search.hpp"

#include <sys/utsname.h>

#include <cstring>

#include "codegen/loader/shared_library.hpp"

namespace kiln::runtime::cuda {

bool is_wsl() {
  utsname system{};
  return uname(&system) == 0 && strcasestr(system.release, "microsoft") != nullptr;
}

std::vector<std::filesystem::path> driver_candidates(const std::filesystem::path& wsl_folder) {
  // Never the bare libcuda.so: where that exists at all, it is often the toolkit's stub.
  std::vector<std::filesystem::path> names = codegen::loaded_libraries("libcuda.so");
  names.emplace_back("libcuda.so.1");
  names.push_back(wsl_folder / "libcuda.so.1");
  return names;
}

std::string driver_install_advice() {
  return is_wsl() ? "install NVIDIA's driver in Windows, and none inside WSL2"
                  : "install NVIDIA's driver (a container also needs `--gpus all`)";
}

}  // namespace kiln::runtime::cuda
