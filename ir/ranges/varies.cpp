#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "ir/builder.hpp"
#include "ir/ranges/ranges.hpp"

namespace kiln::ir {
namespace {

/// Why a value may change with the argument.
struct Causes {
  bool is_certain = false;
  /// It is read along these axes of these tensors, which may have a stride of 0.
  std::set<std::pair<int, int>> axes;

  void add(const Causes& other) {
    is_certain |= other.is_certain;
    axes.insert(other.axes.begin(), other.axes.end());
  }
};

class Variation {
 public:
  Variation(const Kernel& kernel, Value argument) : kernel_(kernel), copies_{argument} {
    causes_[argument].is_certain = true;
  }

  const Causes& of(Value value) { return causes_[value]; }
  [[nodiscard]] Work work() const { return work_; }

  void visit(const Block& block) {
    for (const Op& op : block.ops) {
      Causes causes;
      for (std::size_t i = 0; i < op.operands.size(); ++i) {
        const bool is_index = op.code == Opcode::load && copies_.contains(op.operands[i]) &&
                              i < kernel_.parameters[op.parameter].axes.size();
        causes.add(is_index ? Causes{.axes = {{op.parameter, static_cast<int>(i)}}}
                            : of(op.operands[i]));
      }
      const bool depends = causes.is_certain || !causes.axes.empty();
      work_.gathers += depends && op.code == Opcode::load ? 1 : 0;
      work_.operations += depends && op.code != Opcode::cast ? 1 : 0;
      // Each of a loop's variables is taken to depend on all that the loop uses.
      for (const Block& inner : op.blocks) {
        for (const Value variable : inner.arguments) causes_[variable] = causes;
        visit(inner);
        for (const Value yielded : inner.yields) causes.add(of(yielded));
      }
      for (const Value result : op.results) causes_[result] = causes;
      if (op.code == Opcode::cast && copies_.contains(op.operands[0]) &&
          kernel_.type(op.result()) == DType::i64) {
        copies_.insert(op.result());
      }
    }
  }

 private:
  const Kernel& kernel_;
  std::unordered_map<Value, Causes> causes_;
  /// The values that equal the argument.
  std::unordered_set<Value> copies_;
  Work work_;
};

/// Whether the first `count` elements along an axis may differ. Those past its end read as 0.
Value differs_along(Kernel& kernel, Builder& b, int parameter, int axis, Value count) {
  const Parameter& tensor = kernel.parameters[parameter];
  const Axis& declared = tensor.axes[axis];
  const Value size = declared.dimension < 0 ? b.integer(declared.size)
                                            : kernel.dimensions[declared.dimension].value;
  Op& expanded = b.add(Opcode::is_expanded, DType::boolean);
  expanded.parameter = parameter;
  expanded.literal = Scalar::from_integer(DType::i32, axis);
  const Value moves = b.apply(Opcode::logical_not, {expanded.result()});
  const Value differs = b.apply(Opcode::logical_or,
                                {moves, b.apply(Opcode::less, {size, b.cast(count, DType::i64)})});
  return b.apply(Opcode::logical_and, {b.present(parameter), differs});
}

}  // namespace

Value emit_varies(Kernel& kernel, const Block& function, Value count, std::vector<Op>& ops,
                  Location where) {
  Variation variation(kernel, function.arguments.front());
  variation.visit(function);
  const Causes& causes = variation.of(function.yields.front());
  Builder b(kernel, ops, where);
  Value varies = b.boolean(causes.is_certain);
  if (causes.is_certain) return varies;
  for (const auto& [parameter, axis] : causes.axes)
    varies =
        b.apply(Opcode::logical_or, {varies, differs_along(kernel, b, parameter, axis, count)});
  return varies;
}

Work work_of(const Kernel& kernel, const Block& function) {
  Variation variation(kernel, function.arguments.front());
  variation.visit(function);
  return variation.work();
}

}  // namespace kiln::ir
