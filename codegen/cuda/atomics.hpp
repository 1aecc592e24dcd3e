// Prints atomic writes, for `each` and for grids.
#pragma once

#include <string>
#include <string_view>

#include "ir/kernel.hpp"

namespace kiln::codegen::cuda {

/// Whether it is an atomic write that takes more than `add_atomically` of device/scalar.cuh.
bool needs_atomics_header(const ir::Kernel& kernel, const ir::Op& op);

/// An expression for one element's update, which gives the old value if `write` has a result.
/// `target` is "address, offset, mask".
std::string atomic_update(const ir::Kernel& kernel, const ir::Op& write, std::string_view target,
                          std::string_view value);

}  // namespace kiln::codegen::cuda
