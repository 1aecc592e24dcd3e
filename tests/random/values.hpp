#pragma once

#include <vector>

#include "ir/scalar.hpp"
#include "tests/random/dice.hpp"

namespace kiln::test {

/// Zeros, infinities, NaNs, subnormals, extremes, rounding ties, shift counts around the width, and
/// the values at which a cast to another dtype starts to saturate.
const std::vector<ir::Scalar>& special_values(DType dtype);

/// A special value, arbitrary bits, or a number small enough to survive some arithmetic.
ir::Scalar random_value(Dice& dice, DType dtype);

}  // namespace kiln::test
