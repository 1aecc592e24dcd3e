#pragma once

#include <cstddef>
#include <span>

#include "src/runtime/cuda/driver.hpp"

namespace kiln::runtime::cuda {

/// Device memory for tools, tests and the interpreter. Failures are DeviceErrors.
class Buffer {
 public:
  Buffer(const Driver& driver, int device, std::size_t bytes);
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  /// A device address, which is null when the size is 0.
  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }

  /// Both copy at the buffer's start, on the default stream, and have finished when they return.
  void upload(std::span<const std::byte> bytes) const;
  void download(std::span<std::byte> bytes) const;

 private:
  const Driver* driver_;
  int device_;
  std::size_t size_;
  void* data_ = nullptr;
};

}  // namespace kiln::runtime::cuda
