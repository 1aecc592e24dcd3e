#include "src/signature/empty_list.hpp"

#include <algorithm>
#include <vector>

#include "ir/interpreter/interpreter.hpp"

namespace kiln::signature {

void check_known_requirements(const ir::Kernel& kernel, std::span<const Known> parameters) {
  std::vector<bool> is_known(kernel.values.size());
  ir::BoundMember member{std::vector<DType>(kernel.type_variables.size())};
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const auto [is_present, bits] = parameters[i];
    is_known[kernel.parameters[i].value] = bits.has_value();
    member.arguments.push_back({is_present.value_or(false), bits.value_or(0)});
  }
  const auto needs_a_member = [&](const ir::Op& op) {
    if (op.code == ir::Opcode::present) return !parameters[op.parameter].is_present;
    if (op.code == ir::Opcode::same_type || op.code == ir::Opcode::is_expanded ||
        ir::is_layout_query(op.code) || info(op.code).nature == ir::Nature::target) {
      return true;
    }
    return std::ranges::any_of(op.results,
                               [&](ir::Value result) { return kernel.type(result).is_variable(); });
  };
  ir::Kernel checks = kernel;
  checks.body.ops.clear();
  for (const ir::Op& op : kernel.body.ops) {
    if ((op.code != ir::Opcode::require && !is_pure(op)) || contains(op, needs_a_member)) continue;
    if (!std::ranges::all_of(captures_of(op),
                             [&](ir::Value value) -> bool { return is_known[value]; }))
      continue;
    for (const ir::Value result : op.results) is_known[result] = true;
    checks.body.ops.push_back(op);
  }
  ir::interpret(checks, {&member, 1}, {});
}

}  // namespace kiln::signature
