#pragma once

#include <string>

#include "codegen/checks.hpp"

namespace kiln::runtime {

/// The message of the `require` that failed, as the host would have given it.
std::string describe(const codegen::Failure& failure);

}  // namespace kiln::runtime
