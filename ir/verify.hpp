#pragma once

#include <string_view>

#include "ir/kernel.hpp"

namespace kiln::ir {

/// Checks that every value is defined before it is used, and that every operation is well typed.
/// Kernel text cannot break these rules, so a breach is an InternalError: a pass is at fault.
void verify(const Kernel& kernel);

/// The same for the shapes of tiles, in a kernel that has not been scheduled.
void verify_shapes(const Kernel& kernel);

/// One rule of a verifier. Unless it holds, throws an InternalError that says `what` of the
/// operation.
void require(bool holds, const Op& op, std::string_view what);

}  // namespace kiln::ir
