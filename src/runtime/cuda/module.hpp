#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "src/runtime/cuda/driver.hpp"

namespace kiln::runtime::cuda {

/// A cubin in the driver, which belongs to no context. Loading is safe while a stream captures.
/// It is never unloaded, because Kiln cannot know when the host's last graph has let go of it.
class Module {
 public:
  /// Copies `cubin`. Throws DeviceError if the driver refuses it.
  Module(const Driver& driver, std::string_view cubin);

  /// A handle that cuLaunchKernel takes in any context. It is loaded on `device` at once, so a
  /// cubin that the device cannot run is a DeviceError here and not at the first launch.
  [[nodiscard]] CUfunction function(const std::string& name, int device,
                                    std::size_t dynamic_shared_bytes) const;

 private:
  const Driver* driver_;
  CUlibrary library_ = nullptr;
};

}  // namespace kiln::runtime::cuda
