// The CUDA driver, opened at run time.
#pragma once

#include <cuda.h>

#include <atomic>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/target.hpp"
#include "src/runtime/cuda/driver_search.hpp"

// cuda.h renames many functions by macro, such as cuMemAlloc to cuMemAlloc_v2. The same macro
// renames the member, its type and the symbol looked up, so the three always agree.
#define KILN_DRIVER_FUNCTIONS(X)       \
  X(cuInit)                            \
  X(cuDriverGetVersion)                \
  X(cuGetErrorName)                    \
  X(cuGetErrorString)                  \
  X(cuDeviceGet)                       \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetAttribute)              \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuCtxGetCurrent)                   \
  X(cuCtxGetDevice)                    \
  X(cuCtxGetId)                        \
  X(cuCtxPushCurrent)                  \
  X(cuCtxPopCurrent)                   \
  X(cuCtxSynchronize)                  \
  X(cuLibraryLoadData)                 \
  X(cuLibraryGetKernel)                \
  X(cuKernelGetFunction)               \
  X(cuKernelSetAttribute)              \
  X(cuOccupancyMaxActiveClusters)      \
  X(cuLaunchKernel)                    \
  X(cuLaunchKernelEx)                  \
  X(cuMemAlloc)                        \
  X(cuMemFree)                         \
  X(cuMemPoolCreate)                   \
  X(cuMemPoolDestroy)                  \
  X(cuMemPoolSetAttribute)             \
  X(cuMemAllocFromPoolAsync)           \
  X(cuMemFreeAsync)                    \
  X(cuMemGetInfo)                      \
  X(cuMemHostRegister)                 \
  X(cuMemHostGetDevicePointer)         \
  X(cuMemcpyHtoDAsync)                 \
  X(cuMemcpyDtoHAsync)                 \
  X(cuMemcpyDtoDAsync)                 \
  X(cuMemsetD8Async)                   \
  X(cuMemsetD32Async)                  \
  X(cuStreamCreate)                    \
  X(cuStreamDestroy)                   \
  X(cuStreamSynchronize)               \
  X(cuStreamWaitEvent)                 \
  X(cuStreamIsCapturing)               \
  X(cuStreamBeginCapture)              \
  X(cuStreamEndCapture)                \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuEventCreate)                     \
  X(cuEventDestroy)                    \
  X(cuEventRecord)                     \
  X(cuEventQuery)                      \
  X(cuEventSynchronize)                \
  X(cuUserObjectCreate)                \
  X(cuGraphRetainUserObject)           \
  X(cuGraphInstantiateWithFlags)       \
  X(cuGraphLaunch)                     \
  X(cuGraphDestroy)                    \
  X(cuGraphExecDestroy)                \
  X(cuTensorMapEncodeTiled)

namespace kiln::codegen {
class SharedLibrary;
}

namespace kiln::runtime::cuda {

struct DeviceInfo {
  std::string name;
  codegen::Target target;
  int multiprocessors = 0;
  CUdevice handle = 0;
  bool has_memory_pools = false;
};

/// Throws DeviceError in a child that was forked after a Driver was opened. The driver's threads
/// and locks do not survive a fork, so any call to it could hang.
void require_same_process();
/// Whether this is such a child.
bool was_forked();

class Driver {
 public:
  /// The initialized driver at `override_path`, or when that is empty the one that the process
  /// already has, or else the system's. The result lives as long as the process, and has at least
  /// one device. Throws DeviceError, saying what was tried and what to do.
  static const Driver& open(const std::filesystem::path& override_path,
                            const std::filesystem::path& wsl_folder = wsl_driver_folder);

  /// The newest CUDA that it supports, such as 12040 for 12.4.
  [[nodiscard]] int version() const { return version_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] int device_count() const { return static_cast<int>(devices_.size()); }
  /// Throws DeviceError if there is no such device.
  [[nodiscard]] const DeviceInfo& device(int index) const { return slot(index).info; }
  /// Kiln's own pool of the device's memory, which is made on first need and lives as long as the
  /// process. The device must be current.
  [[nodiscard]] CUmemoryPool pool(int index) const;
  [[nodiscard]] bool is_capturing(CUstream stream) const;

  /// Throws DeviceError for a failure. `doing` reads like "launching lion".
  void check(CUresult result, std::string_view doing) const {
    if (result != CUDA_SUCCESS) [[unlikely]] {
      fail(result, doing);
    }
  }

#define KILN_DECLARE(name) decltype(&::name) name = nullptr;
  KILN_DRIVER_FUNCTIONS(KILN_DECLARE)
#undef KILN_DECLARE
  /// Bound to its first version: the second, which cuda.h names, needs a 12.8 driver.
  decltype(&::cuEventElapsedTime) cuEventElapsedTime = nullptr;
  /// cuStreamGetCaptureInfo_v2. The third version, which cuda.h names, needs a 12.3 driver.
  CUresult (*get_capture_info)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                               const CUgraphNode**, std::size_t*) = nullptr;

 private:
  friend class DeviceScope;

  struct Slot {
    DeviceInfo info;
    mutable std::atomic<CUcontext> primary_context = nullptr;
    mutable std::atomic<CUmemoryPool> pool = nullptr;
  };

  explicit Driver(const codegen::SharedLibrary& library);

  void list_devices();
  [[nodiscard]] const Slot& slot(int index) const {
    if (index < 0 || index >= device_count()) refuse_index(index);
    return devices_[static_cast<std::size_t>(index)];
  }
  [[noreturn]] void refuse_index(int index) const;
  [[nodiscard]] CUcontext primary_context(const Slot& slot) const;
  [[noreturn]] void fail(CUresult result, std::string_view doing) const;

  std::filesystem::path path_;
  int version_ = 0;
  std::vector<Slot> devices_;
};

/// Makes a device current on this thread. A current context on that device is kept, whoever made
/// it; otherwise the device's primary context is pushed, and popped at the end of the scope.
class DeviceScope {
 public:
  /// Throws DeviceError if there is no such device, or in a child forked after CUDA started.
  DeviceScope(const Driver& driver, int index);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    CUcontext popped = nullptr;
    if (pushed_) driver_.cuCtxPopCurrent(&popped);
  }

 private:
  const Driver& driver_;
  bool pushed_ = false;
};

}  // namespace kiln::runtime::cuda
