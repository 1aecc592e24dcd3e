#include "codegen/cuda/atomics.hpp"

#include <fmt/format.h>

#include <array>

#include "codegen/cuda/expression.hpp"

namespace kiln::codegen::cuda {
namespace {

using ir::Opcode;

/// A call on the pointer `a` and the value `b`, or nothing if the GPU has no such instruction.
std::string instruction_for(Opcode combiner, DType dtype) {
  if (combiner != Opcode::add) {
    if (ir::is_float(dtype) || size_of(dtype) < 4) return {};
    return combiner == Opcode::min ? "atomicMin(a, b)" : "atomicMax(a, b)";
  }
  if (ir::is_half(dtype)) return fmt::format("add_{}_atomically(a, b)", name_of(dtype));
  if (dtype == DType::i64) return "atomicAdd(reinterpret_cast<u64*>(a), u64(b))";
  return size_of(dtype) < 4 ? "" : "atomicAdd(a, b)";
}

/// Of the values `a` and `b`.
std::string joined(Opcode combiner, DType dtype) {
  const DType wide = ir::is_narrow_float(dtype) ? DType::f32 : dtype;
  const auto cast = [](DType from, DType to, const std::string& operand) {
    return expression(Opcode::cast, from, to, {&operand, 1});
  };
  const std::array operands{cast(dtype, wide, "a"), cast(dtype, wide, "b")};
  return cast(wide, dtype, expression(combiner, wide, wide, operands));
}

}  // namespace

bool needs_atomics_header(const ir::Kernel& kernel, const ir::Op& op) {
  return op.is_atomic && (!op.results.empty() || op.combiner != Opcode::add ||
                          size_of(kernel.dtype(op.operands.back())) < 4);
}

std::string atomic_update(const ir::Kernel& kernel, const ir::Op& write, std::string_view target,
                          std::string_view value) {
  const DType dtype = kernel.dtype(write.operands.back());
  const std::string arguments = fmt::format("{}, {}({})", target, name_of(dtype), value);
  if (!needs_atomics_header(kernel, write)) return fmt::format("add_atomically({})", arguments);
  const std::string instruction = instruction_for(write.combiner, dtype);
  if (instruction.empty()) {
    return fmt::format("fetch_by_swapping({0}, []({1} a, {1} b) {{ return {2}; }})", arguments,
                       name_of(dtype), joined(write.combiner, dtype));
  }
  return fmt::format("fetch_by_instruction({0}, []({1}* a, {1} b) {{ return {2}; }})", arguments,
                     name_of(dtype), instruction);
}

}  // namespace kiln::codegen::cuda
