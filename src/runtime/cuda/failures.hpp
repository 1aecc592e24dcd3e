// Where one runtime's kernels on one GPU leave a failed `require` for the host: see
// codegen/checks.hpp.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "codegen/checks.hpp"
#include "src/runtime/cuda/driver.hpp"

namespace kiln::runtime::cuda {

class Failures {
 public:
  explicit Failures(int device) : device_(device) {}

  /// For a call on `stream` whose verdict lies at `verdict`. The device must be current.
  codegen::Checking begin_call(const Driver& driver, CUstream stream, std::uint64_t verdict);

  /// Removes a failure that the GPU has reported, and gives its message. Waits for nothing.
  std::optional<std::string> take();

 private:
  [[nodiscard]] bool is_in_use() const { return is_in_use_.load(std::memory_order_acquire); }

  int device_;
  std::mutex mutex_;
  /// Never freed, since a graph may outlive the runtime.
  codegen::Failure* failure_ = nullptr;
  std::atomic<bool> is_in_use_ = false;
};

}  // namespace kiln::runtime::cuda
