#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "codegen/target.hpp"
#include "kiln/kiln.hpp"
#include "src/runtime/cuda/driver.hpp"
#include "src/runtime/stopwatch.hpp"

namespace kiln::cli {

using runtime::Seconds;

inline Seconds wall_time(const std::function<void()>& work) {
  return runtime::time_on(nullptr, work);
}

/// The CPU or GPU that a command runs on. A GPU's context is current while this lives, so no
/// timing includes making one.
class Processor {
 public:
  /// `name` is "cpu", "cuda" or "cuda:N". An empty one means a GPU if one works, or else the CPU.
  Processor(const Options& options, std::string_view name);

  [[nodiscard]] Device device() const { return device_; }
  /// Null for the CPU.
  [[nodiscard]] const runtime::cuda::Driver* driver() const { return driver_; }
  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] codegen::Target target() const;
  /// "cpu" or "cuda:0".
  [[nodiscard]] std::string name() const;
  /// Such as "cuda:0 (NVIDIA H200, sm_90a)".
  [[nodiscard]] std::string description() const;

  Seconds time(const std::function<void()>& work) const { return runtime::time_on(driver_, work); }

 private:
  void use_gpu(const Options& options, int index);

  Device device_;
  int threads_;
  const runtime::cuda::Driver* driver_ = nullptr;
  std::optional<runtime::cuda::DeviceScope> scope_;
};

}  // namespace kiln::cli
