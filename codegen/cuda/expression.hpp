// Arithmetic as CUDA C++ expressions, in terms of device/scalar.cuh.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "ir/opcode.hpp"
#include "ir/scalar.hpp"

namespace kiln::codegen::cuda {

/// An expression of exactly the literal's type.
std::string literal(ir::Scalar value);

/// `operand` is the type of the last operand. Operands must bind as tightly as a call; so does the
/// result, which has exactly type `result`.
std::string expression(ir::Opcode code, DType operand, DType result,
                       std::span<const std::string> operands);

/// A lambda that joins two values.
std::string combiner(ir::Opcode code, DType dtype);

/// A cast of one element of an array of 8-bit floats, which shares its work with its neighbour's.
std::string widened_element(DType from, DType to, std::string_view array, std::string_view index);

}  // namespace kiln::codegen::cuda
