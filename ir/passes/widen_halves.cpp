#include "ir/builder.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

bool only_moves_bits(Opcode code) {
  return code == Opcode::constant || code == Opcode::select || code == Opcode::bitcast;
}

}  // namespace

Kernel widen_halves(Kernel kernel) {
  rewrite(kernel, kernel.body, [&](const Op& op, Builder& builder) {
    if (!is_arithmetic(op.code) || only_moves_bits(op.code)) return false;
    const DType from = kernel.dtype(op.operands[0]);
    const DType to = kernel.dtype(op.result());
    if ((!is_half(from) && !is_half(to)) || (op.code == Opcode::cast && from == to)) return false;
    std::vector<Value> operands;
    operands.reserve(op.operands.size());
    for (const Value operand : op.operands) operands.push_back(builder.cast(operand, DType::f32));
    const Value wide = op.code == Opcode::cast ? operands[0] : builder.apply(op.code, operands);
    builder.add(Opcode::cast, {wide}).results = op.results;
    return true;
  });
  return kernel;
}

}  // namespace kiln::ir
