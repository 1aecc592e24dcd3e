#include "src/runtime/cuda/module.hpp"

#include <fmt/format.h>

#include "kiln/detail/text.hpp"
#include "src/runtime/cuda/relaxed_capture.hpp"

namespace kiln::runtime::cuda {

Module::Module(const Driver& driver, std::string_view cubin) : driver_(&driver) {
  require_same_process();
  // The driver reads ELF records in place, and a view into a cache entry has no alignment.
  const std::string aligned(cubin);
  const RelaxedCapture relaxed(driver);
  driver.check(
      driver.cuLibraryLoadData(&library_, aligned.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
      "loading a cubin");
}

CUfunction Module::function(const std::string& name, int device,
                            std::size_t dynamic_shared_bytes) const {
  const Driver& driver = *driver_;
  const DeviceScope scope(driver, device);
  const RelaxedCapture relaxed(driver);
  const std::string doing = fmt::format("loading {} on cuda:{}", detail::printable(name), device);

  CUkernel kernel = nullptr;
  driver.check(driver.cuLibraryGetKernel(&kernel, library_, name.c_str()), doing);
  CUfunction loaded = nullptr;
  driver.check(driver.cuKernelGetFunction(&loaded, kernel), doing);
  if (dynamic_shared_bytes > 0) {
    driver.check(driver.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                             static_cast<int>(dynamic_shared_bytes), kernel,
                                             driver.device(device).handle),
                 fmt::format("{} with {} bytes of shared memory", doing, dynamic_shared_bytes));
  }
  return reinterpret_cast<CUfunction>(kernel);
}

}  // namespace kiln::runtime::cuda
