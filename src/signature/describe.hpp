// Arguments in the words that errors use.
#pragma once

#include <string>

#include "kiln/argument.hpp"
#include "src/signature/device.hpp"

namespace kiln::signature {

/// "f32[2,3]"
std::string describe(const Tensor& tensor);
/// What follows "but got": "a tensor f32[2]", "the bool true".
std::string describe(const Value& value);

}  // namespace kiln::signature
