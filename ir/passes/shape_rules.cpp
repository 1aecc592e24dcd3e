#include "ir/passes/shape_rules.hpp"

namespace kiln::ir {

Shape result_shape(const Kernel& kernel, const Op& op,
                   const std::function<int(std::size_t)>& size) {
  const auto shape = [&](std::size_t i) { return kernel.shape(op.operands[i]); };
  const Shape all = kernel.shape_of_all(op.operands);
  if (is_row_reduction(op.code)) return {all.rows, 1};
  if (is_column_reduction(op.code)) return {1, all.columns};
  switch (op.code) {
    case Opcode::row_index: return {size(0), 1};
    case Opcode::column_index: return {1, size(0)};
    case Opcode::broadcast: return {size(1), size(2)};
    case Opcode::gather: return shape(1) | shape(2);
    case Opcode::scatter_add: return {size(3), size(4)};
    case Opcode::sum_to: return shape(1);
    case Opcode::transpose: return all.transposed();
    case Opcode::dot: return {shape(0).rows, shape(1).columns};
    default: return all;
  }
}

}  // namespace kiln::ir
