#include "codegen/cuda/schedule/variation.hpp"

#include <algorithm>

namespace kiln::codegen::cuda {

std::unordered_set<Value> varying_by_program(const Block& program) {
  std::unordered_set<Value> varying(program.arguments.begin(), program.arguments.end());
  const auto varies = [&](Value value) { return varying.contains(value); };
  walk(program, [&](const Op& op) {
    // A loop's variables count, whatever they become.
    if (op.code == Opcode::loop) {
      const std::vector<Value>& arguments = op.blocks[0].arguments;
      varying.insert(arguments.begin() + (varies(op.operands[0]) ? 0 : 1), arguments.end());
    }
    const bool is_formula = op.blocks.empty() && info(op.code).notation != ir::Notation::internal;
    if ((!is_formula && op.code != Opcode::read) || std::ranges::any_of(op.operands, varies))
      varying.insert(op.results.begin(), op.results.end());
  });
  return varying;
}

bool is_under_varying_control(const Block& program, Opcode code) {
  const std::unordered_set<Value> varying = varying_by_program(program);
  bool is_found = false;
  walk(program, [&](const Op& op) {
    if (op.blocks.empty()) return;
    const bool varies = varying.contains(op.operands[0]) ||
                        (op.code == Opcode::loop && varying.contains(op.operands[1]));
    is_found |= varies && contains(op, [&](const Op& inner) { return inner.code == code; });
  });
  return is_found;
}

}  // namespace kiln::codegen::cuda
