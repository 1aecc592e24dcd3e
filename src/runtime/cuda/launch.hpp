#pragma once

#include <cstdint>

#include "kiln/kiln.hpp"
#include "src/runtime/cuda/driver.hpp"
#include "src/runtime/job.hpp"

namespace kiln::runtime::cuda {

/// Puts the job on the stream, waits for nothing, and returns the number of launches.
std::uint64_t launch(const Driver& driver, Job& job, const CallOptions& options);

}  // namespace kiln::runtime::cuda
