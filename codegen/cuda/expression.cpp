#include "codegen/cuda/expression.hpp"

#include <fmt/format.h>

#include <array>
#include <cmath>

namespace kiln::codegen::cuda {
namespace {

using ir::Opcode;

std::string call(std::string_view function, std::span<const std::string> operands) {
  return fmt::format("{}({})", function, fmt::join(operands, ", "));
}

std::string cast(DType from, DType to, const std::string& operand) {
  if (ir::is_quarter(from)) {
    const std::string half = fmt::format("f16_of_{}({})", name_of(from), operand);
    return to == DType::f16 ? half : cast(DType::f16, to, half);
  }
  if (ir::is_half(from)) return fmt::format("widen_{}({})", name_of(from), operand);
  if (ir::is_narrow_float(to)) return fmt::format("nearest_{}({})", name_of(to), operand);
  if (ir::is_float(from) && ir::is_integer(to)) {
    return fmt::format("saturate({}, {}, {})", operand,
                       literal(ir::Scalar::from_integer(to, ir::lowest(to))),
                       literal(ir::Scalar::from_integer(to, ir::highest(to))));
  }
  return fmt::format("{}({})", name_of(to), operand);
}

/// The function that does the operation, or nothing where C++'s operator means the same.
std::string function_of(Opcode code, DType dtype) {
  const char* suffix = dtype == DType::f32 ? "f" : "";
  switch (code) {
    case Opcode::min: return "minimum";
    case Opcode::max: return "maximum";
    case Opcode::remainder: return "modulo";
    case Opcode::fast_divide: return "fast_divide";
    case Opcode::abs: return ir::is_float(dtype) ? fmt::format("fabs{}", suffix) : "magnitude";
    case Opcode::round: return fmt::format("rint{}", suffix);
    case Opcode::bit_and:
    case Opcode::bit_or:
    case Opcode::bit_xor:
    case Opcode::bit_not: return {};
    default: break;
  }
  const ir::OpcodeInfo& row = info(code);
  if (ir::is_integer(dtype) && !is_comparison(code)) return std::string(row.name);
  return row.notation == ir::Notation::call ? fmt::format("{}{}", row.name, suffix) : "";
}

}  // namespace

std::string literal(ir::Scalar value) {
  const DType dtype = value.dtype;
  if (dtype == DType::boolean) return value.to_string();
  if (dtype == DType::f32 || dtype == DType::f64) {
    const double number = value.to_double();
    if (!std::isfinite(number)) {
      return fmt::format("bitcast<{}>({:#x}{})", name_of(dtype), value.bits,
                         dtype == DType::f32 ? "u" : "ull");
    }
    // Nine digits name an f32 whether they are rounded once or twice.
    const std::string text =
        dtype == DType::f32 ? fmt::format("{:#.9g}f", number) : value.to_string();
    return std::signbit(number) ? "(" + text + ")" : text;
  }
  const bool is_small =
      !ir::is_float(dtype) && value.to_integer() > -(1 << 30) && value.to_integer() < 1 << 30;
  if (!is_small) return fmt::format("{}({:#x}ull)", name_of(dtype), value.bits);
  if (dtype == DType::i32 && value.to_integer() >= 0) return value.to_string();
  return fmt::format("{}({})", name_of(dtype), value.to_string());
}

std::string expression(Opcode code, DType operand, DType result,
                       std::span<const std::string> operands) {
  if (code == Opcode::cast)
    return operand == result ? operands[0] : cast(operand, result, operands[0]);
  if (code == Opcode::bitcast) return call(fmt::format("bitcast<{}>", name_of(result)), operands);
  if (code == Opcode::select)
    return fmt::format("({} ? {} : {})", operands[0], operands[1], operands[2]);
  if (const std::string function = function_of(code, operand); !function.empty()) {
    return call(function, operands);
  }
  // C++ promotes narrow operands to int.
  const std::string_view narrow =
      ir::is_integer(result) && size_of(result) < 4 ? name_of(result) : "";
  const std::string_view spelling = info(code).spelling;
  if (operands.size() == 1) return fmt::format("{}({} {})", narrow, spelling, operands[0]);
  return fmt::format("{}({} {} {})", narrow, operands[0], spelling, operands[1]);
}

std::string widened_element(DType from, DType to, std::string_view array, std::string_view index) {
  return cast(from, to, fmt::format("{}, {}", array, index));
}

std::string combiner(Opcode code, DType dtype) {
  const std::array<std::string, 2> operands{"a", "b"};
  return fmt::format("[]({0} a, {0} b) {{ return {1}; }}", name_of(dtype),
                     expression(code, dtype, dtype, operands));
}

}  // namespace kiln::codegen::cuda
