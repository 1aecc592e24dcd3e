#pragma once

#include <set>

#include "ir/derivatives/declarations.hpp"

namespace kiln::ir::derivatives {

/// A derivative reads tensors as the kernel has left them, and gives each store the gradient of its
/// element. So this refuses a tensor that is written after it is read, and an element of floats
/// that may be written twice. It returns the stores that all the elements of a block make together.
std::set<const Op*> check_single_assignment(const Kernel& kernel, const Declarations& declarations);

}  // namespace kiln::ir::derivatives
