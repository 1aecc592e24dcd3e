// Applies local rules to the operations of grids, first to last, and again to what the rules make.
#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "ir/builder.hpp"
#include "ir/passes/definitions.hpp"

namespace kiln::ir {

class Rewriter {
 public:
  /// Returns true if it has replaced the operation. Otherwise the operation is kept as the rule
  /// left it. A branch or a loop is offered after its blocks.
  using Rule = std::function<bool(Op&)>;

  /// What the rules leave unused is dead code afterwards.
  Rewriter(Kernel& kernel, Rule rule);
  void run();

  [[nodiscard]] const Kernel& kernel() const { return kernel_; }
  [[nodiscard]] Shape shape(Value value) const { return kernel_.shape(value); }
  [[nodiscard]] const Definitions& definitions() const { return definitions_; }
  /// Whether one operation uses the value, and the current block defines it.
  [[nodiscard]] bool is_temporary(Value value) const;

  /// Adds an operation, unless a rule finds something better, and returns its result.
  Value make(Op op, Type type, Shape shape);
  /// The same for arithmetic.
  Value make(Opcode code, std::vector<Value> operands);
  Value constant(Scalar literal);
  /// Adds an operation without offering it to the rule.
  void keep(Op op);
  /// Later operations use `by`, which is broadcast if it is smaller. Returns true.
  bool replace(Value old, Value by);

 private:
  void rewrite(Block& block, bool is_in_grid);
  [[nodiscard]] Value current(Value value) const;

  Kernel& kernel_;
  Rule rule_;
  Definitions definitions_;
  std::vector<int> uses_;
  std::unordered_map<Value, Value> replacements_;
  std::unordered_map<Value, const Block*> owners_;
  Block* block_ = nullptr;
  Location location_;
};

}  // namespace kiln::ir
