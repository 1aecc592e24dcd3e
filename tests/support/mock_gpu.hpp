#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "kiln/kiln.hpp"
#include "tests/support/compilers.hpp"
#include "tests/support/mock_cuda/mock_cuda.hpp"

namespace kiln::test {

/// A runtime whose GPUs are the mock's. Their launches run nothing, so any address will do.
struct MockGpu {
  MockCuda mock;
  TemporaryFolder cache;
  Runtime runtime{{.cache_dir = cache.path(), .libcuda = mock.path()}};

  /// Shares no address with any other, and must never be read.
  Tensor tensor(DType dtype, const std::vector<std::int64_t>& shape, int device = 0) {
    next_address += std::uintptr_t{1} << 40;
    return {std::bit_cast<void*>(next_address), dtype, shape, Device::cuda(device)};
  }

  std::uintptr_t next_address = 0;
};

}  // namespace kiln::test
