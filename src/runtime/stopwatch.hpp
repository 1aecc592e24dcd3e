#pragma once

#include <chrono>
#include <functional>

#include "src/runtime/cuda/driver.hpp"

namespace kiln::runtime {

using Seconds = std::chrono::duration<double>;

/// How long the current GPU takes over what `work` puts on its default stream, or with no driver,
/// how long `work` takes. It has finished on return.
Seconds time_on(const cuda::Driver* driver, const std::function<void()>& work);

}  // namespace kiln::runtime
