// Learning when the GPU has done its work.
#pragma once

#include <functional>

#include "src/runtime/cuda/driver.hpp"
#include "src/runtime/device.hpp"

namespace kiln::runtime::cuda {

/// See OpenDevice::time.
Seconds time_with_events(const Driver& driver, const std::function<void()>& work);

/// See OpenDevice::track.
void track_stream(const Driver& driver, int device, CUstream stream,
                  std::function<void(OpenDevice::Waiter)> hand_over);

}  // namespace kiln::runtime::cuda
