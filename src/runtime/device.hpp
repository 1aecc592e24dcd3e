// What Kiln needs of a device. Each kind implements it in a folder of its own, and has a row in the
// table of devices.cpp.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "codegen/plan.hpp"
#include "codegen/target.hpp"
#include "kiln/kiln.hpp"

namespace kiln::runtime {

class Job;

using Seconds = std::chrono::duration<double>;

struct DeviceDescription {
  Device id;
  /// Such as "NVIDIA H200", or "CPU".
  std::string model;
  codegen::Target target;
  /// A GPU's multiprocessors, or the threads that a kernel may use on the CPU.
  int processors = 0;
  /// What a compiler must suit, or 0.
  int driver_version = 0;
};

/// A launch's code on one device.
struct LoadedFunction {
  void* handle = nullptr;
  /// For a persistent launch, the blocks that the device holds at once.
  std::int64_t resident_blocks = 0;
};

/// A binary, which serves every device of its target.
class LoadedCode {
 public:
  virtual ~LoadedCode() = default;
  /// Throws Error if the device with that index cannot run it.
  [[nodiscard]] virtual LoadedFunction function(const codegen::Launch& launch, int index) const = 0;
};

/// Any thread may use it. Failures are DeviceErrors. A null stream is the default one.
class OpenDevice {
 public:
  class Scope {
   public:
    virtual ~Scope() = default;
  };
  enum class Direction : std::uint8_t { to_device, to_host, within_device };
  /// Blocks until some work has ended. It throws nothing, and may outlive the device.
  using Waiter = std::function<void()>;

  virtual ~OpenDevice() = default;

  [[nodiscard]] virtual DeviceDescription describe() const = 0;

  /// Throws Error if the binary does not load on this machine.
  [[nodiscard]] virtual std::unique_ptr<LoadedCode> load(std::string_view binary) const = 0;
  /// Asks the system for what the plan's code needs. If that is refused, returns a warning, and
  /// the device has a lesser target from then on.
  [[nodiscard]] virtual std::optional<std::string> request_features(
      const codegen::Plan& /*plan*/) const {
    return std::nullopt;
  }

  /// `bytes` is not 0. Hold the memory in a Buffer.
  [[nodiscard]] virtual void* allocate(std::size_t bytes) const = 0;
  virtual void free(void* memory) const noexcept = 0;

  /// Runs the job, or puts it on the options' stream. Returns the number of launches.
  virtual std::uint64_t launch(Job& job, const CallOptions& options) = 0;
  /// Removes a `require` that has failed since its call returned, and gives its message.
  virtual std::optional<std::string> take_failure() { return std::nullopt; }
  /// Calls `hand_over` once, with a waiter for the work that is now in the stream: at once, or if
  /// the stream is being captured, on any thread when its graph is destroyed.
  virtual void track(void* stream, std::function<void(Waiter)> hand_over) const = 0;

  /// The functions below need this scope on their thread.
  [[nodiscard]] virtual std::unique_ptr<Scope> make_current() const = 0;
  /// In the order of the stream.
  virtual void copy(Direction direction, void* to, const void* from, std::size_t bytes,
                    void* stream) const = 0;
  virtual void wait(void* stream) const = 0;
  virtual void wait_for_all_streams() const = 0;
  /// Whether the stream's work is recorded in a graph, and not run.
  [[nodiscard]] virtual bool is_capturing(void* stream) const = 0;
  /// How long the device takes over what `work` puts on its default stream. That has finished on
  /// return.
  virtual Seconds time(const std::function<void()>& work) const = 0;
};

inline Seconds wall_time(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::steady_clock::now() - start;
}

}  // namespace kiln::runtime
