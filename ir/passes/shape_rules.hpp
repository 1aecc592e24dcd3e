#pragma once

#include <functional>

#include "ir/kernel.hpp"

namespace kiln::ir {

/// The shape of the one result of an operation without blocks. `size(i)` is the constant that
/// operand `i` stands for.
Shape result_shape(const Kernel& kernel, const Op& op, const std::function<int(std::size_t)>& size);

}  // namespace kiln::ir
