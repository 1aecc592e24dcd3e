// Which optional arguments the members of a list must agree on.
#pragma once

#include <cstdint>

#include "ir/kernel.hpp"

namespace kiln::signature {

/// Bit i is set if the presence of parameter i decides which stages there are, or what is stored to
/// a tensor that the members share. All members go through the same stages, and store the same.
std::uint64_t presences_that_members_share(const ir::Kernel& kernel);

}  // namespace kiln::signature
