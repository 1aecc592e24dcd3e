#include "codegen/cuda/print/workarounds.hpp"

#include <algorithm>
#include <vector>

namespace kiln::codegen::cuda {

Workarounds::Workarounds(const Grid& grid) : grid_(grid) {
  if (!grid.has_async_dots()) return;
  std::set<Value> loaded;
  walk(grid.kernel.body, [&](const Op& op) {
    if (op.code == Opcode::load_shared) loaded.insert(op.result());
    if (op.code == Opcode::mma_start) {
      addends_.insert(op.operands[2]);
      dot_slots_.insert(op.operands.begin(), op.operands.begin() + 2);
      if (grid.storage(op.operands[0]) == Storage::packed && !loaded.contains(op.operands[0]))
        fresh_.insert(op.operands[0]);
    }
    if (op.code == Opcode::loop) find_endangered(op);
    if (op.code != Opcode::programs) return;
    find_endangered(op);
    for (const Op& read : op.blocks[0].ops) {
      if (read.code == Opcode::read && !grid.kernel.shape(read.result()).is_tile() &&
          grid.kernel.dtype(read.result()) == DType::i32) {
        agreed_reads_.insert(&read);
      }
    }
  });
  find_divergent(grid.kernel.body);
}

void Workarounds::find_divergent(const Block& block) {
  const auto is_divergent = [&](Value value) { return divergent_.contains(value); };
  for (const Op& op : block.ops) {
    if (op.is_while) divergent_.insert(LoopView{op}.condition());
    for (const Block& inner : op.blocks) find_divergent(inner);
    const bool is_source =
        (op.code == Opcode::read && !agrees_on_result(op)) || op.code == Opcode::combine ||
        op.code == Opcode::dot || op.code == Opcode::gather || op.code == Opcode::shuffle ||
        (op.code == Opcode::load_shared && !grid_.kernel.shape(op.result()).is_tile());
    const auto yields_divergent = [&](const Block& inner) {
      return std::ranges::any_of(inner.yields, is_divergent);
    };
    if (!agrees_on_result(op) && (is_source || std::ranges::any_of(op.operands, is_divergent) ||
                                  std::ranges::any_of(op.blocks, yields_divergent))) {
      divergent_.insert(op.results.begin(), op.results.end());
    }
  }
}

bool Workarounds::agrees_on_steering(const Op& control, Value value) const {
  return divergent_.contains(value) && contains(control, [](const Op& op) {
           return op.code == Opcode::mma_start || op.code == Opcode::copy;
         });
}

bool Workarounds::votes_on(const Op& loop) {
  return std::ranges::count(loop.blocks[0].ops, Opcode::mma_start, &Op::code) > 0;
}

bool Workarounds::renews_thread_before(const Op& loop) const {
  return grid_.has_producer() && std::ranges::any_of(loop.blocks[0].ops, is_dot);
}

void Workarounds::find_endangered(const Op& loop) {
  // Only what comes from a dot, a slot or a variable of the loop cannot be hoisted out of it.
  const std::vector<Value>& arguments = loop.blocks[0].arguments;
  std::set<Value> fresh(arguments.begin() + 1, arguments.end());
  std::vector<const Op*> dots;
  walk(loop.blocks[0], [&](const Op& op) {
    bool is_fresh = is_dot(op) || op.code == Opcode::load_shared || op.code == Opcode::gather ||
                    op.code == Opcode::loop;
    for_each_use(op, [&](Value value) { is_fresh |= fresh.contains(value); });
    if (is_fresh) fresh.insert(op.results.begin(), op.results.end());
    if (op.code == Opcode::loop)
      fresh.insert(op.blocks[0].arguments.begin() + 1, op.blocks[0].arguments.end());
    if (op.code == Opcode::mma_start && grid_.storage(op.operands[0]) == Storage::packed)
      dots.push_back(&op);
  });
  for (const Op* dot : dots) {
    const auto may_take_its_registers = [&](const Op* other) {
      // One that starts right behind it is pending at the same time.
      return other->operands[0] != dot->operands[0] && other != dot + 1;
    };
    const auto is_dot_itself = [&](const Op& op) { return &op == dot; };
    const auto is_inner_loop = [&](const Op& op) {
      return &op != &loop && op.code == Opcode::loop && contains(op, is_dot_itself);
    };
    if (!fresh.contains(dot->operands[0]) && !contains(loop, is_inner_loop) &&
        std::ranges::any_of(dots, may_take_its_registers)) {
      endangered_.insert(dot);
    }
  }
}

}  // namespace kiln::codegen::cuda
