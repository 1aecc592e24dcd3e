#pragma once

#include <cstdint>

#include "tests/random/trial.hpp"

namespace kiln::test {

/// The kernels from this seed on have 8-bit floats too.
inline constexpr int first_seed_with_quarters = 512;

/// A valid kernel with no race and no index out of range, and a call to it. Each value that the
/// kernel names is hashed into an output, so no wrong one goes unseen.
Trial random_trial(std::uint64_t seed);

/// Every operation and cast of one dtype, each into a tensor named after it, on every pair of the
/// dtype's special values.
Trial operation_table(DType dtype);

}  // namespace kiln::test
