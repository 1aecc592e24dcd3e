// What defines each value, as a copy that stays good while a pass rebuilds the blocks.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "ir/kernel.hpp"

namespace kiln::ir {

class Definitions {
 public:
  struct Definition {
    /// Control flow stands for anything unknown.
    Opcode code = Opcode::branch;
    std::vector<Value> operands;
    Scalar literal;
    int parameter = -1;
    bool is_masked = false;
  };

  Definitions() = default;
  explicit Definitions(const Kernel& kernel) {
    walk(kernel.body, [&](const Op& op) { note(op); });
  }

  /// References to other definitions stay valid.
  void note(const Op& op) {
    if (!op.blocks.empty() || op.results.empty()) return;
    if (op.result() >= definitions_.size()) definitions_.resize(op.result() + 1);
    definitions_[op.result()] = {op.code, op.operands, op.literal, op.parameter, op.is_masked};
  }

  const Definition& operator[](Value value) const {
    return value < definitions_.size() ? definitions_[value] : unknown_;
  }

  /// A tile that repeats a constant is one too.
  [[nodiscard]] std::optional<Scalar> constant(Value value) const {
    while ((*this)[value].code == Opcode::broadcast) value = (*this)[value].operands[0];
    const Definition& definition = (*this)[value];
    return definition.code == Opcode::constant ? std::optional(definition.literal) : std::nullopt;
  }

  [[nodiscard]] bool is(Value value, double number) const {
    const std::optional<Scalar> known = constant(value);
    return known && known->to_double() == number;
  }

  /// Whether the way in which a float is made shows it to be positive, or else NaN.
  [[nodiscard]] bool is_positive(Value value, int depth = 0) const {
    if (const std::optional<Scalar> known = constant(value)) return known->to_double() > 0;
    const auto operand = [&](std::size_t i) {
      return depth < 4 && is_positive((*this)[value].operands[i], depth + 1);
    };
    switch ((*this)[value].code) {
      case Opcode::max: return operand(0) || operand(1);
      case Opcode::min: return operand(0) && operand(1);
      case Opcode::select: return operand(1) && operand(2);
      default: return false;
    }
  }

 private:
  std::deque<Definition> definitions_;
  Definition unknown_;
};

}  // namespace kiln::ir
