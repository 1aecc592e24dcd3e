#include <algorithm>
#include <optional>
#include <utility>

#include "ir/builder.hpp"
#include "ir/passes/definitions.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

/// row_max(tile) > bound.
struct Rise {
  Value tile = no_value, bound = no_value;
};

class Guard {
 public:
  explicit Guard(Kernel& kernel) : kernel_(kernel), definitions_(kernel) {}

  /// Holds back each `select` by a rise until something needs it, so that they share one branch.
  void guard(Block& block) {
    std::vector<Op> held;
    for (Op& op : std::exchange(block.ops, {})) {
      for (Block& inner : op.blocks) guard(inner);
      const bool is_choice = chooses_by_rise(op);
      if (uses_any(op, held) ||
          (is_choice && !held.empty() && held[0].operands[0] != op.operands[0])) {
        add_branch(std::exchange(held, {}), block);
      }
      (is_choice ? held : block.ops).push_back(std::move(op));
    }
    add_branch(std::move(held), block);
  }

 private:
  [[nodiscard]] std::optional<Rise> rise_of(Value condition) const {
    const auto& [code, operands, literal] = definitions_[condition];
    if (code != Opcode::greater || kernel_.dtype(operands[0]) != DType::f32) return std::nullopt;
    const Definitions::Definition& maximum = definitions_[operands[0]];
    if (maximum.code != Opcode::row_max) return std::nullopt;
    return Rise{maximum.operands[0], operands[1]};
  }

  [[nodiscard]] bool chooses_by_rise(const Op& op) const {
    if (op.code != Opcode::select) return false;
    const std::optional<Rise> rise = rise_of(op.operands[0]);
    if (!rise) return false;
    const Shape column{kernel_.shape(rise->tile).rows, 1};
    return column.is_tile() && kernel_.shape(op.result()) == column;
  }

  static bool uses_any(const Op& user, const std::vector<Op>& ops) {
    if (ops.empty()) return false;
    const std::vector<Value> used = captures_of(user);
    return std::ranges::any_of(
        ops, [&](const Op& op) { return std::ranges::count(used, op.result()) > 0; });
  }

  void add_branch(std::vector<Op> choices, Block& block) {
    if (choices.empty()) return;
    const Location location = choices[0].location;
    const auto [tile, bound] = rise_of(choices[0].operands[0]).value_or(Rise{});
    std::vector<Block> arms(2);
    std::vector<Value> results;
    for (const Op& choice : choices) {
      const auto [rows, columns] = kernel_.shape(choice.result());
      Builder rising(kernel_, arms[0].ops, choice.location);
      arms[0].yields.push_back(rising.apply(Opcode::select, choice.operands));
      Builder level(kernel_, arms[1].ops, choice.location);
      const Value otherwise = choice.operands[2];
      arms[1].yields.push_back(
          level
              .add(Opcode::broadcast, kernel_.type(otherwise),
                   {otherwise, level.integer(rows, DType::i32), level.integer(columns, DType::i32)})
              .result());
      kernel_.values[arms[1].yields.back()].shape = {rows, columns};
      results.push_back(choice.result());
    }
    Builder builder(kernel_, block.ops, location);
    const Value one = builder.constant(Scalar::from_double(DType::f32, 1));
    const Value rises = builder.add(Opcode::any_above, DType::boolean, {tile, one, bound}).result();
    kernel_.values[rises].shape = {};
    Op& branch = builder.add(Opcode::branch, {rises});
    branch.blocks = std::move(arms);
    branch.results = std::move(results);
  }

  Kernel& kernel_;
  Definitions definitions_;
};

}  // namespace

Kernel guard_rises(Kernel kernel) {
  Guard guard(kernel);
  for (Op& stage : kernel.body.ops) {
    // With a dot, a row lies within one warp, which can then take a branch on its own.
    if (stage.code == Opcode::grid &&
        contains(stage, [](const Op& op) { return op.code == Opcode::dot; })) {
      guard.guard(stage.blocks[0]);
    }
  }
  return kernel;
}

}  // namespace kiln::ir
