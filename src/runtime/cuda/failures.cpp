#include "src/runtime/cuda/failures.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <random>

#include "kiln/error.hpp"
#include "src/runtime/cuda/relaxed_capture.hpp"
#include "src/runtime/failure.hpp"

namespace kiln::runtime::cuda {
namespace {

using codegen::Failure;

/// The start is random, so that neither old workspace nor anything else in it holds a ticket.
std::uint64_t next_ticket() {
  static std::atomic<std::uint64_t> next =
      std::uint64_t{std::random_device()()} << 30 | std::uint64_t{1} << 62;
  return next.fetch_add(1, std::memory_order_relaxed);
}

/// Memory from the driver would go with its context, and the host must be able to read it anyway.
Failure* map_failure() {
  constexpr std::size_t bytes = sizeof(Failure);
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw DeviceError("cannot allocate a page for the GPU's checks");
  // Copying on write would move the parent's page away from under the GPU.
  madvise(pages, bytes, MADV_DONTFORK);
  return static_cast<Failure*>(pages);
}

}  // namespace

codegen::Checking Failures::begin_call(const Driver& driver, CUstream stream,
                                       std::uint64_t verdict) {
  constexpr std::string_view doing = "preparing a check on the GPU";
  CUdeviceptr address = 0;
  // The pages are unregistered again when the context that registered them is destroyed.
  if (!is_in_use() || driver.cuMemHostGetDevicePointer(&address, failure_, 0) != 0) {
    const std::lock_guard lock(mutex_);
    if (failure_ == nullptr) failure_ = map_failure();
    const RelaxedCapture relaxed(driver);
    const CUresult result = driver.cuMemHostRegister(
        failure_, sizeof(Failure), CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (result != CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) driver.check(result, doing);
    driver.check(driver.cuMemHostGetDevicePointer(&address, failure_, 0), doing);
    is_in_use_.store(true, std::memory_order_release);
  }
  // Every replay of a graph has the same ticket, so one that failed must not stop the next.
  if (driver.is_capturing(stream))
    driver.check(driver.cuMemsetD32Async(verdict, 0, 2, stream), doing);
  return {verdict, next_ticket(), address};
}

std::optional<std::string> Failures::take() {
  if (!is_in_use() || was_forked()) return std::nullopt;
  const std::atomic_ref state(failure_->state);
  if (state.load(std::memory_order_acquire) != Failure::ready) return std::nullopt;
  const std::lock_guard lock(mutex_);
  if (state.load(std::memory_order_acquire) != Failure::ready) return std::nullopt;
  const std::string message = runtime::describe(*failure_);
  state.store(Failure::none, std::memory_order_release);
  return fmt::format("{}; cuda:{} found this in an earlier call, which stored nothing", message,
                     device_);
}

}  // namespace kiln::runtime::cuda
