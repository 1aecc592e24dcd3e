#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "codegen/target.hpp"
#include "kiln/kiln.hpp"
#include "src/runtime/device.hpp"

namespace kiln::cli {

using runtime::Seconds;
using runtime::wall_time;

/// The CPU or GPU that a command runs on. It is current while this lives, so no timing includes
/// starting it.
class Processor {
 public:
  /// `name` is "cpu", "cuda" or "cuda:N". An empty one means a GPU if one works, or else the CPU.
  Processor(const Options& options, std::string_view name);

  [[nodiscard]] Device device() const { return opened_->describe().id; }
  [[nodiscard]] const runtime::OpenDevice& opened() const { return *opened_; }
  [[nodiscard]] codegen::Target target() const { return opened_->describe().target; }
  /// How many the host may use.
  [[nodiscard]] int threads() const { return threads_; }
  /// "cpu" or "cuda:0".
  [[nodiscard]] std::string name() const;
  /// Such as "cuda:0 (NVIDIA H200, sm_90a)".
  [[nodiscard]] std::string description() const;

  Seconds time(const std::function<void()>& work) const { return opened_->time(work); }

 private:
  std::unique_ptr<runtime::OpenDevice> opened_;
  std::unique_ptr<runtime::OpenDevice::Scope> scope_;
  int threads_;
};

}  // namespace kiln::cli
