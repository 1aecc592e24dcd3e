#include "codegen/cpu/tiles/fusion.hpp"

#include <algorithm>

#include "ir/tile_access.hpp"

namespace kiln::codegen::cpu {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

// Bounds the code that each use of a deferred tile repeats, and the depth of recursion over one.
constexpr int highest_cost = 200;

}  // namespace

bool is_full_transpose(const ir::Kernel& kernel, const Op& op) {
  return op.code == Opcode::transpose && kernel.shape(op.result()).is_matrix();
}

Fusion::Fusion(const ir::Kernel& kernel, const ir::Block& body)
    : kernel_(kernel), of_(kernel.values.size()), is_written_(kernel.parameters.size()) {
  survey(body, nullptr);
  decide(body);
}

void Fusion::for_each_part(Value value, const std::function<void(Value)>& visit) const {
  if (!kernel_.shape(value).is_tile()) return;
  visit(value);
  if (!is_deferred(value)) return;
  for (const Value input : inputs_of(*definition(value))) for_each_part(input, visit);
}

void Fusion::survey(const ir::Block& block, const Op* owner) {
  const auto use = [&](Value value, const Op* user) {
    ++of_[value].uses;
    of_[value].user = user;
    of_[value].used_in = &block;
  };
  for (const Value argument : block.arguments) of_[argument].defined_at = clock_;
  for (const Op& op : block.ops) {
    times_[&op] = ++clock_;
    if (op.code == Opcode::write) is_written_[op.parameter] = true;
    for (const Value input : inputs_of(op)) use(input, &op);
    for (const Value result : op.results) {
      of_[result].definition = op.blocks.empty() ? &op : nullptr;
      of_[result].defined_at = of_[result].last_use = clock_;
    }
    for (const ir::Block& inner : op.blocks) survey(inner, &op);
  }
  times_[&block] = ++clock_;
  for (const Value yielded : block.yields) use(yielded, owner);
}

/// Indices and masks are cheaper to work out again than to keep, however often they are used.
bool Fusion::is_formula(const Op& op) const {
  if (op.code == Opcode::transpose) return !is_full_transpose(kernel_, op);
  if (!is_arithmetic(op.code)) {
    return is_tile_index(op.code) || op.code == Opcode::broadcast;
  }
  const auto is_float = [&](Value value) { return ir::is_float(kernel_.dtype(value)); };
  return !is_float(op.result()) && std::none_of(op.operands.begin(), op.operands.end(), is_float);
}

/// Only if each element is then still worked out once.
bool Fusion::fuses_into_user(const Op& op, const ir::Block& block) const {
  const Value value = op.result();
  if (of_[value].uses != 1 || of_[value].used_in != &block) return false;
  const Op& user = *of_[value].user;
  const bool is_factor = user.code == Opcode::dot && user.operands[2] != value;
  if (op.code == Opcode::transpose) return is_factor;
  if (op.code == Opcode::read ? is_written_[op.parameter] : !is_arithmetic(op.code)) return false;
  if (is_formula(user)) return false;
  if (user.code == Opcode::write) return shape_of_access(kernel_, user) == kernel_.shape(value);
  const bool may_repeat_it = is_arithmetic(user.code) || user.code == Opcode::read ||
                             (user.code == Opcode::dot && !is_factor);
  return !may_repeat_it || kernel_.shape(user.result()) == kernel_.shape(value);
}

void Fusion::decide(const ir::Block& block) {
  for (const Op& op : block.ops) {
    if (op.blocks.empty() && !op.results.empty() && kernel_.shape(op.result()).is_tile()) {
      int cost = 1;
      for (const Value input : inputs_of(op)) cost += of_[input].cost;
      if (cost <= highest_cost && (is_formula(op) || fuses_into_user(op, block))) {
        of_[op.result()].is_deferred = true;
        of_[op.result()].cost = cost;
        continue;
      }
    }
    for (const Value input : inputs_of(op)) note_use(input, time_of(op));
    if (op.code == Opcode::loop) open_loops_.push_back(&op);
    for (const ir::Block& inner : op.blocks) decide(inner);
    if (op.code == Opcode::loop) open_loops_.pop_back();
  }
  for (const Value yielded : block.yields) note_use(yielded, end_of(block));
}

void Fusion::note_use(Value value, int time) {
  for_each_part(value, [&](Value part) {
    Facts& facts = of_[part];
    facts.last_use = std::max(facts.last_use, time);
    for (const Op* loop : open_loops_) {
      if (time_of(*loop) <= facts.defined_at) continue;
      facts.last_use = std::max(facts.last_use, end_of(loop->blocks[0]));
    }
  });
}

}  // namespace kiln::codegen::cpu
