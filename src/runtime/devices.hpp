// The kinds of device that Kiln has, and the devices that one runtime has opened.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/runtime/device.hpp"
#include "src/runtime/finding.hpp"

namespace kiln::runtime {

/// Throws DeviceError, saying what was tried and what to do.
std::unique_ptr<OpenDevice> open_device(const Options& options, Device device);
/// A GPU if one works, or else the CPU.
std::unique_ptr<OpenDevice> open_default_device(const Options& options);
/// The first device of the kind that the target's code runs on, whether this machine has it or not.
Device device_for(const codegen::Target& target);
/// What works of each kind: its driver, its devices and its compiler.
std::vector<Finding> diagnose_devices(const Options& options);

/// Takes no lock.
class Devices {
 public:
  explicit Devices(const Options& options) : options_(options) {}
  Devices(const Devices&) = delete;
  Devices& operator=(const Devices&) = delete;
  ~Devices();

  /// Opens it on first use, for as long as this lives. Throws DeviceError.
  OpenDevice& open(Device device);
  /// Lets a test run the code of an older CPU level. It must come before the first call.
  void use_cpu_target(codegen::Target target);

  /// Comes before the first launch that may fail after its call has returned, so that programs
  /// with none pay one load in `raise_failure`.
  void expect_failures() { expects_failures_.store(true, std::memory_order_release); }
  /// Throws the ArgumentError of a `require` that a device has found to fail, if there is one.
  void raise_failure() {
    if (expects_failures_.load(std::memory_order_acquire)) raise_reported_failure();
  }
  /// Removes such a failure, and gives its message. Waits for nothing.
  std::optional<std::string> take_failure();

 private:
  struct Node {
    Device id;
    std::unique_ptr<OpenDevice> device;
    Node* next = nullptr;
  };

  OpenDevice& add(Device id, std::unique_ptr<OpenDevice> device);
  void raise_reported_failure();

  const Options& options_;
  std::atomic<Node*> newest_ = nullptr;
  std::atomic<bool> expects_failures_ = false;
};

}  // namespace kiln::runtime
