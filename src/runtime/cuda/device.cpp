#include "src/runtime/cuda/device.hpp"

#include <fmt/format.h>

#include <bit>
#include <map>
#include <mutex>
#include <utility>

#include "src/runtime/critical_section.hpp"
#include "src/runtime/cuda/events.hpp"
#include "src/runtime/cuda/launch.hpp"
#include "src/runtime/cuda/module.hpp"

namespace kiln::runtime::cuda {
namespace {

class LoadedCubin final : public LoadedCode {
 public:
  LoadedCubin(const Driver& driver, std::string_view cubin)
      : driver_(driver), module_(driver, cubin) {}

  [[nodiscard]] LoadedFunction function(const codegen::Launch& launch, int index) const override {
    CUfunction handle = module_.function(launch.function, index, launch.local_bytes);
    if (!launch.is_persistent) return {handle};
    if (launch.cluster_size == 1)
      return {handle, std::int64_t{launch.occupancy} * driver_.device(index).multiprocessors};
    // A cluster must lie within one group of multiprocessors, whose sizes only the driver knows.
    const std::lock_guard lock(mutex_);
    int& clusters = resident_clusters_[{launch.function, index}];
    if (clusters == 0) clusters = resident_clusters(driver_, index, handle, launch);
    return {handle, std::int64_t{clusters} * launch.cluster_size};
  }

 private:
  const Driver& driver_;
  Module module_;
  mutable std::mutex mutex_;
  /// By function and device.
  mutable std::map<std::pair<std::string, int>, int> resident_clusters_;
};

struct CurrentGpu final : OpenDevice::Scope {
  CurrentGpu(const Driver& driver, int index) : scope(driver, index) {}

  DeviceScope scope;
};

class Gpu final : public OpenDevice {
 public:
  Gpu(const Driver& driver, int index)
      : driver_(driver), index_(index), info_(driver.device(index)), failures_(index) {}

  [[nodiscard]] DeviceDescription describe() const override {
    return {Device::cuda(index_), info_.name, info_.target, info_.multiprocessors,
            driver_.version()};
  }

  [[nodiscard]] std::unique_ptr<LoadedCode> load(std::string_view binary) const override {
    return std::make_unique<LoadedCubin>(driver_, binary);
  }

  [[nodiscard]] void* allocate(std::size_t bytes) const override {
    const DeviceScope scope(driver_, index_);
    CUdeviceptr address = 0;
    driver_.check(driver_.cuMemAlloc(&address, bytes),
                  fmt::format("allocating {} bytes on cuda:{}", bytes, index_));
    return std::bit_cast<void*>(address);
  }

  void free(void* memory) const noexcept override {
    try {
      const DeviceScope scope(driver_, index_);
      driver_.cuMemFree(std::bit_cast<CUdeviceptr>(memory));
    } catch (const DeviceError&) {
      // After a fork or a fatal fault there is no context, and its memory has gone with it.
    }
  }

  std::uint64_t launch(Job& job, const CallOptions& options) override {
    return cuda::launch(driver_, job, options, failures_);
  }

  std::optional<std::string> take_failure() override { return failures_.take(); }

  void track(void* stream, std::function<void(Waiter)> hand_over) const override {
    track_stream(driver_, index_, static_cast<CUstream>(stream), std::move(hand_over));
  }

  [[nodiscard]] std::unique_ptr<Scope> make_current() const override {
    return std::make_unique<CurrentGpu>(driver_, index_);
  }

  void copy(Direction direction, void* to, const void* from, std::size_t bytes,
            void* stream) const override {
    const auto target = std::bit_cast<CUdeviceptr>(to);
    const auto source = std::bit_cast<CUdeviceptr>(from);
    auto* const queue = static_cast<CUstream>(stream);
    switch (direction) {
      case Direction::to_device:
        return driver_.check(driver_.cuMemcpyHtoDAsync(target, from, bytes, queue),
                             "copying to the GPU");
      case Direction::to_host:
        return driver_.check(driver_.cuMemcpyDtoHAsync(to, source, bytes, queue),
                             "copying from the GPU");
      case Direction::within_device:
        return driver_.check(driver_.cuMemcpyDtoDAsync(target, source, bytes, queue),
                             "copying on the GPU");
    }
  }

  void wait(void* stream) const override {
    driver_.check(driver_.cuStreamSynchronize(static_cast<CUstream>(stream)),
                  "waiting for the GPU");
  }

  void wait_for_all_streams() const override {
    driver_.check(driver_.cuCtxSynchronize(), "waiting for the GPU");
  }

  [[nodiscard]] bool is_capturing(void* stream) const override {
    return driver_.is_capturing(static_cast<CUstream>(stream));
  }

  Seconds time(const std::function<void()>& work) const override {
    return time_with_events(driver_, work);
  }

 private:
  const Driver& driver_;
  int index_;
  const DeviceInfo& info_;
  Failures failures_;
};

}  // namespace

std::unique_ptr<OpenDevice> open(const Options& options, int index) {
  const CriticalSection section;
  return std::make_unique<Gpu>(Driver::open(options.libcuda), index);
}

}  // namespace kiln::runtime::cuda
