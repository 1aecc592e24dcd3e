#pragma once

#include <cstdint>

#include "kiln/kiln.hpp"
#include "src/runtime/cuda/driver.hpp"
#include "src/runtime/cuda/failures.hpp"
#include "src/runtime/job.hpp"

namespace kiln::runtime::cuda {

/// Puts the job on the stream, waits for nothing, and returns the number of launches.
std::uint64_t launch(const Driver& driver, Job& job, const CallOptions& options,
                     Failures& failures);

/// How many of the launch's clusters the device holds at once. `function` is what Module gave.
/// Throws DeviceError if it holds none.
int resident_clusters(const Driver& driver, int device, CUfunction function,
                      const codegen::Launch& launch);

}  // namespace kiln::runtime::cuda
