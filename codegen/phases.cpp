#include "codegen/phases.hpp"

#include <algorithm>
#include <ranges>
#include <unordered_set>

namespace kiln::codegen {
namespace {

using ir::Op;
using ir::Value;

void find_escaping(std::vector<Phase>& phases, const ir::Block& block) {
  std::unordered_set<Value> used_later(block.yields.begin(), block.yields.end());
  const auto note = [&](Value value) { used_later.insert(value); };
  for (Phase& phase : std::views::reverse(phases)) {
    if (phase.collective != nullptr) for_each_use(*phase.collective, note);
    for (const Op* op : phase.per_lane) {
      for (const Value result : op->results) {
        if (used_later.contains(result)) phase.escaping.push_back(result);
      }
    }
    for (const Op* op : phase.per_lane) for_each_use(*op, note);
  }
}

}  // namespace

std::vector<Phase> split_into_phases(const ir::Block& block, const ir::Dependences& dependences,
                                     const std::function<bool(const Op&)>& is_collective) {
  const auto is_uniform = [&](Value value) { return dependences[value].is_uniform(); };
  std::vector<Phase> phases(1);
  for (const Op& op : block.ops) {
    const bool gives_uniform = std::any_of(op.results.begin(), op.results.end(), is_uniform);
    const bool is_in_step = op.blocks.empty() || dependences.of_control(op).is_uniform();
    if (op.blocks.empty() && gives_uniform) {
      phases.back().uniform.push_back(&op);
    } else if (is_in_step && (gives_uniform || contains(op, is_collective))) {
      phases.back().collective = &op;
      phases.emplace_back();
    } else {
      phases.back().per_lane.push_back(&op);
    }
  }
  find_escaping(phases, block);
  return phases;
}

}  // namespace kiln::codegen
