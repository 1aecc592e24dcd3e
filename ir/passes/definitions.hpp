// What defines each value, as a copy that stays good while a pass rebuilds the blocks.
#pragma once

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
  };

  explicit Definitions(const Kernel& kernel) : definitions_(kernel.values.size()) {
    walk(kernel.body, [&](const Op& op) {
      if (op.blocks.empty() && !op.results.empty())
        definitions_[op.result()] = {op.code, op.operands, op.literal};
    });
  }

  /// A value that the pass has added is unknown.
  const Definition& operator[](Value value) const {
    return value < definitions_.size() ? definitions_[value] : unknown_;
  }

  [[nodiscard]] std::optional<Scalar> constant(Value value) const {
    const Definition& definition = (*this)[value];
    return definition.code == Opcode::constant ? std::optional(definition.literal) : std::nullopt;
  }

 private:
  std::vector<Definition> definitions_;
  Definition unknown_;
};

}  // namespace kiln::ir
