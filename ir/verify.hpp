#pragma once

#include "ir/kernel.hpp"

namespace kiln::ir {

/// Checks that every value is defined before it is used, and that every operation is well typed.
/// Kernel text cannot break these rules, so a breach is an InternalError: a pass is at fault.
void verify(const Kernel& kernel);

}  // namespace kiln::ir
