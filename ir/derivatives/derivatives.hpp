// What lowering asks for: the derivative of a function, and that of a whole kernel.
#pragma once

#include "ir/derivatives/declarations.hpp"
#include "ir/derivatives/gradients.hpp"

namespace kiln::ir::derivatives {

/// Turns a kernel, whose parameters `gradients` has extended, into its backward pass.
void derive_kernel(Kernel& kernel, Declarations& declarations, Gradients& gradients);

/// Under `deterministic`, makes the atomic sums of gradients the same in any order.
void make_repeatable(Kernel& kernel, Declarations& declarations, Gradients& gradients);

}  // namespace kiln::ir::derivatives
