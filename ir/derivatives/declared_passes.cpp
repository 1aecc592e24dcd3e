// Runs the backward pass that a function with stages has declared.
#include <fmt/format.h>

#include <algorithm>

#include "ir/derivatives/reverse.hpp"

namespace kiln::ir::derivatives {

/// The pass must account for all that the function's results change with.
void Reverse::check_complete(const Op& call, const DeclaredPass& pass) const {
  const auto is_linked = [&](int tensor) {
    return std::ranges::count(pass.links, tensor, &DeclaredPass::Link::tensor) > 0;
  };
  std::vector<Value> seeds = captures_of(call);
  std::erase_if(
      seeds, [&](Value value) { return !active_.contains(value) || pass.totals.contains(value); });
  std::set<int> sources;
  for (int tensor = 0; tensor < pass.first_scratch; ++tensor) {
    if (gradients_->has(tensor) && pass.unlinked.contains(tensor) && !pass.reached.contains(tensor))
      sources.insert(tensor);
  }
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    const Values lost = active_values(kernel_, declarations_, call.blocks[0], seeds,
                                      [&](int tensor) { return sources.contains(tensor); });
    walk(call.blocks[0], [&](const Op& op) {
      if (op.code != Opcode::store) return;
      const bool is_lost = lost.contains(op.operands.back());
      if (op.parameter >= pass.first_scratch) {
        has_grown |= is_lost && sources.insert(op.parameter).second;
      } else if (gradients_->has(op.parameter) && (is_lost || !is_linked(op.parameter))) {
        const std::string& name = kernel_.parameters[op.parameter].name;
        fail(call.location,
             is_lost ? fmt::format("'{}' changes with something that this function's declared "
                                   "derivative gives no gradient",
                                   name)
                     : fmt::format("this function's declared derivative takes no gradient of '{}'",
                                   name),
             is_lost ? "pass that through detach(x)" : "");
      }
    });
  }
}

void Reverse::reverse_declared(const Op& call, const DeclaredPass& pass, Adjoints& adjoints,
                               std::vector<Op>& into) {
  check_complete(call, pass);
  std::vector<Op> body;
  copies_.copy(pass.backward.ops, body, [](const Op& /*op*/) { return true; });
  Emitter out(kernel_, into, call.location);
  for (const DeclaredPass::Link& link : pass.links) gradients_->connect(pass, link, out, body);
  std::ranges::move(body, std::back_inserter(into));
  for (const auto& [value, total] : pass.totals)
    this->pass(value, out.load(total, {}), adjoints, out);
}

}  // namespace kiln::ir::derivatives
