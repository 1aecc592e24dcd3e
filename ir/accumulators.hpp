#pragma once

#include "ir/kernel.hpp"

namespace kiln::ir {

/// Adds a stage that fills each tensor whose undefined contents the kernel would use: an `out`
/// tensor that it updates atomically, or reads first or in the grid that first writes it; or
/// scratch that starts with an atomic update. It gets 0, or the identity of that min or max.
void clear_accumulators(Kernel& kernel);

}  // namespace kiln::ir
