#include "ir/interpreter/interpreter.hpp"

#include "ir/interpreter/machine.hpp"
#include "ir/reduction.hpp"

namespace kiln::ir {
namespace {

using interpreter::Machine;

void run_each(const Kernel& kernel, const Op& each, std::vector<Machine>& machines) {
  std::vector<std::uint64_t> partials;
  for (Machine& machine : machines) machine.execute_each(each, partials);
  const auto words = std::ssize(each.results);
  const auto chunks = words > 0 ? std::ssize(partials) / words : 0;
  partials.resize(partials.size() + words);
  for (std::ptrdiff_t i = 0; i < words; ++i) {
    const Value result = each.results[i];
    const std::uint64_t total =
        join_chunks(each.combiners[i], kernel.dtype(result), &partials[i], chunks, words);
    for (Machine& machine : machines) machine[result].bits = {total};
  }
}

// Members advance together, one operation at a time, because a reduction needs them all.
void run(const Kernel& kernel, const Block& block, std::vector<Machine>& machines) {
  for (const Op& op : block.ops) {
    if (op.code == Opcode::each) {
      run_each(kernel, op, machines);
    } else if (op.code == Opcode::grid) {
      machines.front().execute_grid(op);
    } else if (contains(op, is_stage)) {
      const Block& taken = op.blocks[machines.front()[op.operands[0]][0] != 0 ? 0 : 1];
      run(kernel, taken, machines);
      for (Machine& machine : machines) {
        for (std::size_t i = 0; i < op.results.size(); ++i) {
          machine[op.results[i]] = machine[taken.yields[i]];
        }
      }
    } else {
      for (Machine& machine : machines) machine.execute(op);
    }
  }
}

}  // namespace

void interpret(const Kernel& kernel, std::span<const BoundMember> members, const PrintSink& print,
               Poll poll) {
  const Dependences dependences(kernel);
  std::vector<Machine> machines;
  machines.reserve(members.size());
  for (const BoundMember& member : members) {
    machines.emplace_back(kernel, dependences, member, &member == &members.back(), print, poll);
  }
  if (!machines.empty()) run(kernel, kernel.body, machines);
}

}  // namespace kiln::ir
