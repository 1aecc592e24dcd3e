#include "src/runtime/cuda/driver.hpp"

#include <fmt/format.h>
#include <pthread.h>

#include <array>
#include <cstdlib>
#include <memory>

#include "codegen/loader/open_once.hpp"
#include "codegen/loader/search.hpp"
#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"
#include "src/runtime/cuda/relaxed_capture.hpp"

namespace kiln::runtime::cuda {
namespace {

using codegen::Unusable;

// Before 12.1 a kernel's parameters are limited to 4 KiB, too little for a table of tensors.
constexpr int oldest_version = 12010;

// The default pool gives all its memory back whenever the host waits for the GPU, and mapping it
// again takes far longer than a launch. Its threshold is the host's to set, so Kiln has its own.
constexpr cuuint64_t pool_bytes_kept = cuuint64_t{64} << 20;

constexpr const char* use_spawn =
    "start child processes with spawn, as in multiprocessing.get_context(\"spawn\"), or fork "
    "before the first use of a GPU";

std::atomic<bool> forked_after_start = false;

void watch_for_fork() {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { forked_after_start = true; });
}

std::string describe(const Driver& driver, CUresult result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (driver.cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      driver.cuGetErrorString(result, &meaning) != CUDA_SUCCESS) {
    return fmt::format("error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", name, meaning);
}

Unusable no_device() {
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    return Unusable(fmt::format("reports no device, with CUDA_VISIBLE_DEVICES='{}'",
                                detail::printable(visible)),
                    "unset CUDA_VISIBLE_DEVICES, or set it to a GPU that `nvidia-smi -L` lists");
  }
  return Unusable("reports no device",
                  "check that `nvidia-smi` lists a GPU; if not, " + driver_install_advice());
}

Unusable stub() {
  return Unusable("is a stub for linking against, not a driver",
                  "take its folder out of LD_LIBRARY_PATH; with no other libcuda.so.1, " +
                      driver_install_advice());
}

Unusable failure_to_start(const Driver& driver, CUresult result) {
  switch (result) {
    case CUDA_ERROR_STUB_LIBRARY: return stub();
    case CUDA_ERROR_NO_DEVICE: return no_device();
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
      return Unusable("does not match the NVIDIA kernel module that is running",
                      "reboot if the driver was just updated; in a container, remove the image's "
                      "own libcuda so that the host's is used");
    case CUDA_ERROR_NOT_INITIALIZED:
      return Unusable("cannot start, as happens in a process that was forked after CUDA started",
                      use_spawn);
    default:
      return Unusable("fails to start with " + describe(driver, result),
                      "run `nvidia-smi`, which reports on the driver and the GPUs");
  }
}

[[noreturn]] void refuse_fork() {
  throw DeviceError(fmt::format(
      "cannot use a GPU in a process that was forked after CUDA started; {}", use_spawn));
}

}  // namespace

bool was_forked() { return forked_after_start.load(std::memory_order_relaxed); }

void require_same_process() {
  if (was_forked()) refuse_fork();
}

const Driver& Driver::open(const std::filesystem::path& override_path,
                           const std::filesystem::path& wsl_folder) {
  require_same_process();
  return codegen::open_once<Driver>(override_path, [&] {
    codegen::Search search({.consequence = "cannot use a GPU",
                            .noun = "NVIDIA driver",
                            .setting = "KILN_LIBCUDA",
                            .install = driver_install_advice()});
    std::unique_ptr<Driver> driver;
    const auto adopt = [&](const codegen::SharedLibrary& library) {
      driver.reset(new Driver(library));
    };
    if (!search.run(override_path, [&] { return driver_candidates(wsl_folder); }, adopt)) {
      throw DeviceError(search.failure());
    }
    watch_for_fork();
    return driver;
  });
}

Driver::Driver(const codegen::SharedLibrary& library) : path_(library.path()) {
  // The version comes first, so that an old driver is reported as old, not as lacking a function.
  KILN_BIND(cuDriverGetVersion)
  if (cuDriverGetVersion(&version_) == CUDA_ERROR_STUB_LIBRARY) throw stub();
  if (version_ < oldest_version) {
    throw Unusable(fmt::format("supports CUDA {}.{}, and Kiln needs 12.1 or later", version_ / 1000,
                               version_ % 1000 / 10),
                   "update NVIDIA's driver to release 530 or later");
  }
  KILN_DRIVER_FUNCTIONS(KILN_BIND)
  library.bind(cuEventElapsedTime, "cuEventElapsedTime");
  library.bind(get_capture_info, "cuStreamGetCaptureInfo_v2");

  if (const CUresult result = cuInit(0); result != CUDA_SUCCESS) {
    throw failure_to_start(*this, result);
  }
  list_devices();
  if (devices_.empty()) throw no_device();
}

void Driver::list_devices() {
  constexpr std::string_view doing = "listing the GPUs";
  int count = 0;
  check(cuDeviceGetCount(&count), doing);
  devices_ = std::vector<Slot>(count);
  for (int index = 0; index < count; ++index) {
    DeviceInfo& info = devices_[index].info;
    check(cuDeviceGet(&info.handle, index), doing);
    const auto attribute = [&](CUdevice_attribute which) {
      int value = 0;
      check(cuDeviceGetAttribute(&value, which, info.handle), doing);
      return value;
    };
    std::array<char, 256> name{};
    check(cuDeviceGetName(name.data(), name.size() - 1, info.handle), doing);
    info.name = name.data();
    info.target =
        codegen::Target::for_gpu(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                                 attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                                 attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN));
    info.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    info.has_memory_pools = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0;
  }
}

void Driver::refuse_index(int index) const {
  throw DeviceError(
      fmt::format("there is no cuda:{}; this process sees {} GPU{}, numbered from 0 after "
                  "CUDA_VISIBLE_DEVICES is applied",
                  index, device_count(), device_count() == 1 ? "" : "s"));
}

CUcontext Driver::primary_context(const Slot& slot) const {
  CUcontext context = slot.primary_context.load(std::memory_order_acquire);
  if (context != nullptr) return context;
  const RelaxedCapture relaxed(*this);
  // Threads that race here get the same context, and it is never released anyway.
  check(cuDevicePrimaryCtxRetain(&context, slot.info.handle), "starting the GPU's context");
  slot.primary_context.store(context, std::memory_order_release);
  return context;
}

CUmemoryPool Driver::pool(int index) const {
  const Slot& owner = slot(index);
  CUmemoryPool shared = owner.pool.load(std::memory_order_acquire);
  if (shared != nullptr) return shared;

  constexpr std::string_view doing = "making a pool for workspace";
  const RelaxedCapture relaxed(*this);
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = index;
  CUmemoryPool made = nullptr;
  check(cuMemPoolCreate(&made, &properties), doing);
  cuuint64_t kept = pool_bytes_kept;
  const CUresult result = cuMemPoolSetAttribute(made, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept);
  if (result == CUDA_SUCCESS && owner.pool.compare_exchange_strong(shared, made)) return made;
  cuMemPoolDestroy(made);
  check(result, doing);
  return shared;
}

bool Driver::is_capturing(CUstream stream) const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  check(cuStreamIsCapturing(stream, &status), "asking about the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void Driver::fail(CUresult result, std::string_view doing) const {
  std::string_view advice;
  switch (result) {
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_LAUNCH_FAILED:
      advice =
          "; an earlier kernel may be the cause, and the process cannot use CUDA again. Rerun "
          "with CUDA_LAUNCH_BLOCKING=1 to find it";
      break;
    case CUDA_ERROR_OUT_OF_MEMORY: advice = "; `nvidia-smi` shows what holds the memory"; break;
    default: break;
  }
  throw DeviceError(
      fmt::format("CUDA failed while {}: {}{}", doing, describe(*this, result), advice));
}

DeviceScope::DeviceScope(const Driver& driver, int index) : driver_(driver) {
  require_same_process();
  const Driver::Slot& slot = driver.slot(index);
  CUcontext current = nullptr;
  driver.check(driver.cuCtxGetCurrent(&current), "asking for the current context");
  if (current != nullptr) {
    if (current == slot.primary_context.load(std::memory_order_relaxed)) return;
    CUdevice device = 0;
    if (driver.cuCtxGetDevice(&device) == CUDA_SUCCESS && device == slot.info.handle) return;
  }
  driver.check(driver.cuCtxPushCurrent(driver.primary_context(slot)), "switching to the GPU");
  pushed_ = true;
}

}  // namespace kiln::runtime::cuda
