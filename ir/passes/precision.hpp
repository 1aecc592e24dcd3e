// Which floats of a grid have, or need, no more than about 16 bits of precision.
#pragma once

#include <vector>

#include "ir/kernel.hpp"

namespace kiln::ir {

/// The values that are computed from a dot whose factors have one of these dtypes.
std::vector<bool> computed_from_dots(const Kernel& kernel, DTypeSet dtypes);

/// The values that have no use but to end, through float arithmetic, as a 16-bit float.
std::vector<bool> rounded_to_halves(const Kernel& kernel);

/// The values that end, through float arithmetic, as a whole number or an 8-bit float. There the
/// last bit can count: floor(6 / 3) must be 2, and quantized values are often ties.
std::vector<bool> rounded_to_integers(const Kernel& kernel);

}  // namespace kiln::ir
