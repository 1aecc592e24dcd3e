#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <span>

namespace kiln::cli {

/// Uninitialized bytes on the host, aligned as a GPU's allocations are.
class HostMemory {
 public:
  static constexpr std::size_t alignment = 256;

  static constexpr std::size_t round_up(std::size_t size) {
    return (size + alignment - 1) / alignment * alignment;
  }

  HostMemory() = default;
  /// Throws Error for more than the machine has, which Linux might grant and then kill us for.
  explicit HostMemory(std::size_t size);

  [[nodiscard]] std::span<std::byte> bytes() const { return {data_.get(), size_}; }

 private:
  struct Free {
    void operator()(std::byte* data) const { std::free(data); }
  };

  std::unique_ptr<std::byte, Free> data_;
  std::size_t size_ = 0;
};

}  // namespace kiln::cli
