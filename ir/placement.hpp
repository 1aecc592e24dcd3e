#pragma once

#include "ir/kernel.hpp"

namespace kiln::ir {

/// Checks that each operation stands where every target can run it with one result: stages at the
/// top, reductions where all elements arrive, and no read that races with a write. Throws
/// CompileError.
void check_placement(const Kernel& kernel);

}  // namespace kiln::ir
