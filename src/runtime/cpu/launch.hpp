#pragma once

#include <cstdint>

#include "src/runtime/job.hpp"

namespace kiln::runtime::cpu {

/// Runs the job to its end, and returns the number of launches. `workspace` may be null. Throws
/// Interrupted, once all threads have stopped, if the host asks.
std::uint64_t launch(Job& job, void* workspace, int max_threads);

}  // namespace kiln::runtime::cpu
