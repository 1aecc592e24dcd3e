// What each arithmetic operation computes, to the bit. The interpreter, constant folding and the
// host's part of a launch all use this; the back ends are tested against it.
#pragma once

#include <cstdint>

#include "ir/opcode.hpp"
#include "ir/scalar.hpp"

namespace kiln::ir {

/// Takes and gives Scalar::bits. Operands that the operation does not have are ignored.
using Evaluator = std::uint64_t (*)(std::uint64_t, std::uint64_t, std::uint64_t);

/// Null if the operation is not arithmetic on `operand`. Only a cast looks at `result`.
Evaluator evaluator(Opcode code, DType operand, DType result);

Scalar convert(Scalar value, DType dtype);

/// The value that `combiner` leaves every other value unchanged with.
Scalar identity_of(Opcode combiner, DType dtype);

/// The bits of a dot's element that has been summed in f64. An f32 is rounded, and an i32 wraps.
std::uint64_t sum_of_dot(DType dtype, double total);

}  // namespace kiln::ir
