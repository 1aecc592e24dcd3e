#include "ir/passes/bounds.hpp"

namespace kiln::ir {
namespace {

constexpr int row_symbol = -1, column_symbol = -2;

/// Whether `slack` exceeds by a constant something that the bound keeps from being negative.
bool has_slack(const Bound& bound, const Polynomial& slack) {
  const Polynomial room = bound.extent - bound.index - Polynomial::constant(1);
  return (slack - room).as_constant() >= 0 || (slack - bound.index).as_constant() >= 0;
}

}  // namespace

Bounds::Bounds(const Kernel& kernel, const Specialization& specialization,
               const IndexAnalysis& analysis, bool ignores_orientation)
    : kernel_(kernel),
      analysis_(analysis),
      ignores_orientation_(ignores_orientation),
      extents_(kernel.parameters.size()) {
  for (std::size_t i = 0; i < extents_.size(); ++i) {
    for (const Axis& axis : kernel.parameters[i].axes) {
      std::optional<Polynomial>& extent = extents_[i].emplace_back();
      if (axis.broadcasts) continue;
      if (axis.dimension < 0) {
        extent = Polynomial::constant(axis.size);
      } else if (const Dimension& named = kernel.dimensions[axis.dimension]; named.is_constant) {
        extent = Polynomial::constant(specialization.dimensions[axis.dimension]);
      } else {
        extent = form_of(named.value);
      }
    }
  }
  for (const Op& op : kernel.body.ops) {
    if (op.code != Opcode::scratch) continue;
    for (const Value extent : op.operands) extents_[op.parameter].emplace_back(form_of(extent));
  }
}

std::optional<Bound> Bounds::of(const Op& access, std::size_t axis) const {
  const std::optional<Polynomial>& extent = extents_[access.parameter][axis];
  if (!extent) return std::nullopt;
  return Bound{form_of(access.operands[axis]), *extent};
}

bool Bounds::orders(const Bound& bound, Value low, Value high, int gap) const {
  return is_integer(kernel_.dtype(low)) &&
         has_slack(bound, form_of(high) - form_of(low) - Polynomial::constant(gap));
}

bool Bounds::is_nonnegative(const Bound& bound, Value value) const {
  return has_slack(bound, form_of(value));
}

bool Bounds::implies(const Bound& bound, Value condition) const {
  const Definitions::Definition& made = analysis_.definitions()[condition];
  return (made.code == Opcode::less || made.code == Opcode::less_equal) &&
         orders(bound, made.operands[0], made.operands[1], made.code == Opcode::less ? 1 : 0);
}

Polynomial Bounds::form_of(Value value) const {
  int budget = 48;
  return form_of(value, budget);
}

// An operation that may overflow is a symbol, so the form is exact.
Polynomial Bounds::form_of(Value value, int& budget) const {
  const IndexFacts facts = analysis_[value];
  const Definitions::Definition& made = analysis_.definitions()[value];
  if (made.code == Opcode::constant) return Polynomial::constant(made.literal.to_integer());
  if (made.code == Opcode::row_index) return Polynomial::symbol(row_symbol);
  if (made.code == Opcode::column_index)
    return Polynomial::symbol(ignores_orientation_ ? row_symbol : column_symbol);
  Polynomial whole = Polynomial::symbol(static_cast<int>(value));
  if (--budget < 0) return whole;
  if (const Value source = analysis_.uncast(value); source != value) return form_of(source, budget);
  const bool is_sum = made.code == Opcode::add || made.code == Opcode::subtract;
  if (facts.may_overflow || (!is_sum && made.code != Opcode::multiply)) return whole;
  const Polynomial a = form_of(made.operands[0], budget);
  const Polynomial b = form_of(made.operands[1], budget);
  if (!a.is_small() || !b.is_small()) return whole;
  if (!is_sum) return a * b;
  return made.code == Opcode::add ? a + b : a - b;
}

}  // namespace kiln::ir
