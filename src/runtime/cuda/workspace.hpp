// The workspace of a call whose host supplies none.
#pragma once

#include <cstddef>
#include <cstdint>

#include "src/runtime/cuda/driver.hpp"

namespace kiln::runtime::cuda {

/// Memory that is freed in stream order, which a graph can capture too. The device must be current.
class Workspace {
 public:
  enum class Source : std::uint8_t {
    pool,
    /// For a device without memory pools: allocations that Kiln keeps, and hands out again.
    kept_blocks,
  };

  Workspace(const Driver& driver, CUstream stream) : driver_(driver), stream_(stream) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    if (address_ != 0) release();
  }

  /// At most once. Throws DeviceError.
  void* allocate(std::size_t bytes, int device, Source source);

 private:
  struct Block;

  void take_block(std::size_t bytes);
  void release();

  const Driver& driver_;
  CUstream stream_;
  CUdeviceptr address_ = 0;
  Source source_ = Source::pool;
  /// Null once a graph owns it.
  Block* block_ = nullptr;
};

}  // namespace kiln::runtime::cuda
