#include "codegen/cuda/tiles/late_joins.hpp"

#include <algorithm>
#include <array>

namespace kiln::codegen::cuda::tiles {

using ir::Op;
using ir::Opcode;
using ir::Value;

std::map<Value, Value> find_late_joins(const ir::Kernel& kernel, const Op& grid,
                                       const Residences& residences) {
  std::map<Value, Value> totals;
  walk(grid.blocks[0], [&](const Op& loop) {
    for (std::size_t i = 0; loop.code == Opcode::loop && i < loop.results.size(); ++i) {
      const Value total = loop.blocks[0].arguments[i + 1];
      const Value next = loop.blocks[0].yields[i];
      const Op* step = residences.definition(next);
      if (step == nullptr || (step->code != Opcode::add && step->code != Opcode::fma) ||
          step->operands.front() != total) {
        continue;
      }
      const Value term = step->operands.back();
      const Op* sum = residences.definition(term);
      const auto is_used_once = [&](Value value) { return residences.demands(value) == 1; };
      if (sum != nullptr && sum->code == Opcode::row_sum &&
          kernel.shape(sum->operands[0]).columns > 1 && kernel.shape(term) == kernel.shape(total) &&
          residences.is_constant(loop.operands[i + 2], 0) &&
          std::ranges::all_of(std::array{total, next, term}, is_used_once)) {
        totals[term] = loop.results[i];
      }
    }
  });
  return totals;
}

}  // namespace kiln::codegen::cuda::tiles
