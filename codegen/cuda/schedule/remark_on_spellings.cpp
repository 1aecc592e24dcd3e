#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

void remark_on_widened_dot(Grid& grid, const std::vector<const Op*>& definitions, const Op& dot) {
  const auto narrow_type = [&](Value factor) {
    const Op* cast = definitions[factor];
    return grid.kernel.dtype(cast != nullptr && cast->code == Opcode::cast ? cast->operands[0]
                                                                           : factor);
  };
  const DType narrow = narrow_type(dot.operands[0]);
  if (grid.kernel.dtype(dot.operands[0]) != DType::f32 || !ir::is_narrow_float(narrow) ||
      narrow != narrow_type(dot.operands[1])) {
    return;
  }
  grid.remark(dot.location, "this 'dot' is slower than it need be: its factors are widened to f32",
              fmt::format("leave them in {}; the sum is in f32 either way", name_of(narrow)));
}

void remark_on_loop(Grid& grid, const std::vector<const Op*>& definitions, const Op& op) {
  const LoopView loop{op};
  const std::vector<Op>& ops = loop.body().ops;
  std::set<Value> moving{loop.index()};
  for (const Op& inner : ops) {
    const auto moves = [&](Value value) { return moving.contains(value); };
    if (inner.blocks.empty() && inner.code != Opcode::read &&
        std::ranges::any_of(inner.operands, moves))
      moving.insert(inner.results.begin(), inner.results.end());
    // guard_masks has put each mask that ranges can decide under a branch.
    if (inner.code == Opcode::select && ir::is_float(grid.kernel.dtype(inner.result())) &&
        moves(inner.operands[0]) && !grid.is_in_registers(inner.operands[0]) &&
        grid.kernel.shape(inner.operands[0]).is_matrix()) {
      grid.remark(inner.location,
                  "this mask is applied to every tile: its indices' ranges do not decide it",
                  "compare sums of multiples of the indices, or put it under an 'if'");
    }
  }
  for (std::size_t i = 0; i < loop.variables(); ++i) {
    const Op* read = definitions[loop.next(i)];
    const auto takes_it = [&](const Op& dot) {
      return dot.code == Opcode::dot &&
             (dot.operands[0] == loop.current(i) || dot.operands[1] == loop.current(i));
    };
    if (read == nullptr || read->code != Opcode::read || std::ranges::none_of(ops, takes_it))
      continue;
    grid.remark(
        read->location,
        fmt::format("'{}' reaches its 'dot' through registers: it is loaded an iteration early",
                    grid.kernel.parameters[read->parameter].name),
        "load it in the iteration that uses it; Kiln fetches it ahead by itself");
  }
}

}  // namespace

Grid remark_on_spellings(Grid grid) {
  const std::vector<const Op*> definitions = definitions_in(grid.kernel, grid.kernel.body);
  walk(grid.program(), [&](const Op& op) {
    if (op.code == Opcode::dot) remark_on_widened_dot(grid, definitions, op);
    if (op.code == Opcode::loop && std::ranges::any_of(op.blocks[0].ops, is_dot))
      remark_on_loop(grid, definitions, op);
  });
  return grid;
}

}  // namespace kiln::codegen::cuda
