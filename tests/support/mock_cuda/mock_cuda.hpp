// A CUDA driver with no GPU behind it. Its device memory is host memory, and a launch is recorded
// but runs nothing. It reads these variables once, when it is loaded:
//
//   MOCK_CUDA_INIT        what cuInit returns; 0 by default, and 34 makes a stub
//   MOCK_CUDA_VERSION     13000 by default
//   MOCK_CUDA_DEVICES     2 by default
//   MOCK_CUDA_SM          90 by default
//   MOCK_CUDA_SHARED_KIB  the shared memory of a block; 227 by default
//   MOCK_CUDA_POOLS       0 for a device without memory pools
//   MOCK_CUDA_CLUSTERS    the clusters of any kernel that a device holds at once; 60 by default
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <map>
#include <stdexcept>
#include <string>

#include "tests/support/mock_cuda/record.hpp"
#include "tests/support/temporary_folder.hpp"

namespace kiln::test {

/// A fresh copy of the mock, with state of its own. Give its path() as Options::libcuda.
class MockCuda {
 public:
  explicit MockCuda(const std::map<std::string, int>& variables = {}) {
    std::filesystem::copy_file(KILN_MOCK_CUDA, path());
    for (const auto& [name, value] : variables) {
      setenv(name.c_str(), std::to_string(value).c_str(), 1);
    }
    handle_ = dlopen(path().c_str(), RTLD_NOW | RTLD_LOCAL);
    for (const auto& [name, value] : variables) unsetenv(name.c_str());
    if (handle_ == nullptr) throw std::runtime_error(dlerror());
  }

  [[nodiscard]] std::filesystem::path path() const { return folder_.path() / "libmock_cuda.so"; }

  [[nodiscard]] MockRecord record() const {
    MockRecord record;
    reinterpret_cast<decltype(&mock_cuda_record)>(dlsym(handle_, "mock_cuda_record"))(&record);
    return record;
  }

 private:
  TemporaryFolder folder_;
  void* handle_;
};

}  // namespace kiln::test
