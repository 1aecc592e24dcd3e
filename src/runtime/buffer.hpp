#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "src/runtime/device.hpp"

namespace kiln::runtime {

/// Uninitialized memory of a device, which must outlive it, for tuning, tools and tests.
class Buffer {
 public:
  Buffer(const OpenDevice& device, std::size_t bytes)
      : size_(bytes), data_(bytes > 0 ? device.allocate(bytes) : nullptr, {&device}) {}

  /// An address on the device, which is null when the size is 0.
  [[nodiscard]] void* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }

  /// Both copy at the buffer's start, on the default stream, and have finished when they return.
  void upload(std::span<const std::byte> bytes) const {
    transfer(OpenDevice::Direction::to_device, data(), bytes.data(), bytes.size());
  }
  void download(std::span<std::byte> bytes) const {
    transfer(OpenDevice::Direction::to_host, bytes.data(), data(), bytes.size());
  }

 private:
  struct Free {
    const OpenDevice* device;
    void operator()(void* memory) const { device->free(memory); }
  };

  void transfer(OpenDevice::Direction direction, void* to, const void* from,
                std::size_t bytes) const;

  std::size_t size_;
  std::unique_ptr<void, Free> data_;
};

}  // namespace kiln::runtime
