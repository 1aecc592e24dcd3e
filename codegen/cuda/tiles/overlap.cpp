#include "codegen/cuda/tiles/overlap.hpp"

#include <algorithm>

namespace kiln::codegen::cuda::tiles {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

bool is_dot(const Op& op) { return op.code == Opcode::dot; }

/// Whether `value` is `sum`, or is worked out from it only as the dot starts.
bool leads_from(const Residences& residences, Value value, Value sum) {
  if (value == sum || residences[value] != Residence::fused) return value == sum;
  const std::vector<Value>& operands = residences.definition(value)->operands;
  return std::any_of(operands.begin(), operands.end(),
                     [&](Value operand) { return leads_from(residences, operand, sum); });
}

/// Whether the operand stays where it is until the next round has begun.
bool outlasts_round(const GridPlan& plan, const Op& loop, const Overlap& overlap,
                    std::size_t side) {
  if (side == 0 && plan.has_left_in_registers(*overlap.last))
    return overlap.first != nullptr &&
           plan.residences[overlap.last->operands[0]] != Residence::staged;
  const Value tile = plan.residences.operand_of(*overlap.last, side).tile;
  if (plan.residences[tile] != Residence::staged) return false;
  const Ring& ring = plan.ring_of(tile);
  const std::vector<Op>& ops = loop.blocks[0].ops;
  const auto is_user = [&](const Op& op) { return plan.residences.consumes(op, tile); };
  return ring.loop != &loop ||
         (ring.depth > 1 && std::count_if(ops.begin(), ops.end(), is_user) == 1);
}

}  // namespace

std::optional<Overlap> find_overlap(const GridPlan& plan, const Op& loop) {
  if (loop.code != Opcode::loop || !plan.grid.schedule.overlap) return std::nullopt;
  const ir::Block& body = loop.blocks[0];
  Overlap overlap;
  for (const Op& op : body.ops) {
    if (!op.blocks.empty() && contains(op, is_dot)) return std::nullopt;
    if (!is_dot(op)) continue;
    if (overlap.first == nullptr) overlap.first = overlap.last;
    overlap.last = &op;
  }
  if (overlap.last == nullptr) return std::nullopt;
  const auto yielded = std::find(body.yields.begin(), body.yields.end(), overlap.last->result());
  if (yielded == body.yields.end()) return std::nullopt;
  overlap.sum = body.arguments[1 + (yielded - body.yields.begin())];

  const Residences& residences = plan.residences;
  const Value start = overlap.last->operands[2];
  const bool is_in_place = residences.demands(*yielded) == 1 &&
                           residences.demands(overlap.sum) == 1 &&
                           (overlap.first != nullptr ? leads_from(residences, start, overlap.sum)
                                                     : start == overlap.sum);
  if (is_in_place && outlasts_round(plan, loop, overlap, 0) &&
      outlasts_round(plan, loop, overlap, 1))
    return overlap;
  return std::nullopt;
}

}  // namespace kiln::codegen::cuda::tiles
