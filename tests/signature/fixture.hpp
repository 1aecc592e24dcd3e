#pragma once

#include <deque>
#include <string>
#include <vector>

#include "kiln/kiln.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/temporary_folder.hpp"

namespace kiln::test {

struct Host {
  TemporaryFolder cache;
  Runtime runtime{{.cache_dir = cache.path()}};
  Kernel lion = runtime.kernel("lion");
  std::deque<std::vector<std::uint64_t>> memory;

  /// Zeros, in host memory whatever `device` says.
  Tensor tensor(DType dtype, const std::vector<std::int64_t>& shape, Device device = {}) {
    const Tensor described(nullptr, dtype, shape);
    return {memory.emplace_back(described.size() + 1).data(), dtype, shape, device};
  }
  Tensor f32(const std::vector<std::int64_t>& shape) { return tensor(DType::f32, shape); }
};

template <typename T>
T& first_of(const Tensor& tensor) {
  return *static_cast<T*>(tensor.data());
}

inline std::string refusal(const Kernel& kernel, Kernel::ArgumentList arguments) {
  return message_of<ArgumentError>([&] { kernel(arguments); });
}

}  // namespace kiln::test
