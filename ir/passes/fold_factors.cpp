// In `(s * a - max(m, row_max(s * a))) * k`, everything under k grows in proportion to `a`. So k
// can join `a`, and then m holds k times what it did. The difference is still 0 at the maximum.
#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>

#include "ir/builder.hpp"
#include "ir/passes/definitions.hpp"
#include "ir/passes/passes.hpp"
#include "ir/passes/precision.hpp"

namespace kiln::ir {
namespace {

/// The first operand of those that scale along with the result, if all from there on do.
std::optional<std::size_t> first_proportional(Opcode code) {
  switch (code) {
    case Opcode::select: return 1;
    case Opcode::add:
    case Opcode::subtract:
    case Opcode::negate:
    case Opcode::min:
    case Opcode::max:
    case Opcode::row_min:
    case Opcode::row_max:
    case Opcode::column_min:
    case Opcode::column_max: return 0;
    default: return std::nullopt;
  }
}

/// Calls `visit(use, block, result)` for the uses that `op` itself has. `block` is the one that
/// yields it, if any. `result` grows in proportion to the use, or else is no_value.
template <typename Visitor>
void for_each_input(const Kernel& kernel, Op& op, const Visitor& visit) {
  for (std::size_t i = 0; i < op.operands.size(); ++i) {
    Value result = no_value;
    if (op.code == Opcode::loop && i >= 2) result = op.results[i - 2];
    if (i >= first_proportional(op.code).value_or(op.operands.size()) ||
        (op.code == Opcode::broadcast && i == 0) ||
        (op.code == Opcode::multiply && i == 1 && !kernel.shape(op.operands[i]).is_tile())) {
      result = op.result();
    }
    visit(op.operands[i], nullptr, result);
  }
  for (Block& block : op.blocks) {
    for (std::size_t i = 0; i < block.yields.size(); ++i)
      visit(block.yields[i], &block, op.results[i]);
  }
}

class FactorFolder {
 public:
  FactorFolder(Kernel& kernel, Block& body, double factor, const std::vector<bool>& is_rough)
      : kernel_(kernel), body_(body), definitions_(kernel), factor_(factor), is_rough_(is_rough) {
    walk(body, [&](Op& op) {
      for_each_input(kernel, op, [&](Value use, Block*, Value result) {
        if (result != no_value) inputs_[result].push_back(use);
      });
      for (std::size_t i = 0; op.code == Opcode::loop && i < op.results.size(); ++i) {
        inputs_[LoopView{op}.current(i)] = {op.results[i]};
        inputs_[op.results[i]].push_back(LoopView{op}.current(i));
      }
    });
  }

  void run() {
    walk(body_, [&](const Op& op) {
      if (op.code == Opcode::multiply && definitions_.is(op.operands[1], factor_) &&
          is_rough(op.result()) && collect(op.operands[0])) {
        folded_.insert(op.result());
      }
    });
    if (pays_and_is_safe()) rescale();
  }

 private:
  [[nodiscard]] bool is_rough(Value value) const {
    return value < is_rough_.size() && is_rough_[value];
  }

  [[nodiscard]] bool is_matrix(Value value) const { return kernel_.shape(value).is_matrix(); }

  /// Adds all that `top` is made of, if that ends in constants and in scaled dots. Any other
  /// term would round differently from what it may be meant to cancel, or could overflow, as a mask
  /// times the lowest float would.
  bool collect(Value top) {
    std::set<Value> found;
    for (std::vector<Value> pending{top}; !pending.empty();) {
      const Value value = pending.back();
      pending.pop_back();
      const Opcode code = definitions_[value].code;
      if (code == Opcode::constant || scaled_.contains(value) || !found.insert(value).second)
        continue;
      const auto inputs = inputs_.find(value);
      if (inputs == inputs_.end() || kernel_.dtype(value) != DType::f32) return false;
      if (code == Opcode::multiply && !is_rough(value)) return false;
      if (code != Opcode::multiply)
        pending.insert(pending.end(), inputs->second.begin(), inputs->second.end());
    }
    scaled_.merge(found);
    return true;
  }

  [[nodiscard]] bool is_folded(const Op& op) const {
    return op.code == Opcode::multiply && folded_.contains(op.result());
  }

  /// Whether the use is one that must be scaled, or that is scaled already.
  [[nodiscard]] bool stays_scaled(const Op& op, Value use, Value result) const {
    return scaled_.contains(result) || (is_folded(op) && use == op.operands[0]);
  }

  /// Other users get a value scaled back. That must not cost a pass over a tile, and it would not
  /// give back exactly a constant that they may test for.
  bool pays_and_is_safe() {
    bool is_possible = std::ranges::any_of(folded_, [&](Value x) { return is_matrix(x); }) &&
                       std::ranges::none_of(folded_, [&](Value x) { return scaled_.contains(x); });
    bool has_other_users = false;
    bool has_constants = false;
    walk(body_, [&](Op& op) {
      for_each_input(kernel_, op, [&](Value use, Block*, Value result) {
        const bool is_inside = stays_scaled(op, use, result);
        if (scaled_.contains(use) && !is_inside) {
          has_other_users = true;
          is_possible &= !is_matrix(use);
        }
        const double number = definitions_.constant(use).value_or(Scalar{}).to_double();
        if (!is_inside || number == 0 || std::isinf(number)) return;
        has_constants |= op.code != Opcode::multiply;
        is_possible &= std::isnormal(static_cast<float>(number * factor_));
      });
    });
    return is_possible && !(has_other_users && has_constants);
  }

  void rescale() {
    rewrite(kernel_, body_, [&](Op& op, Builder& before) {
      if (is_folded(op)) {
        op.code = Opcode::cast;
        op.operands.pop_back();
        return false;
      }
      for_each_input(kernel_, op, [&](Value& use, Block* block, Value result) {
        if (scaled_.contains(use) == scaled_.contains(result)) return;
        Builder builder = block == nullptr ? before : Builder(kernel_, block->ops, op.location);
        const double by = scaled_.contains(result) ? factor_ : 1 / factor_;
        use = builder.apply(Opcode::multiply,
                            {use, builder.constant(Scalar::from_double(DType::f32, by))});
      });
      return false;
    });
  }

  Kernel& kernel_;
  Block& body_;
  Definitions definitions_;
  double factor_;
  const std::vector<bool>& is_rough_;
  /// What each value grows in proportion to.
  std::unordered_map<Value, std::vector<Value>> inputs_;
  /// The values that take on the factor, and the products that then lose it.
  std::set<Value> scaled_, folded_;
};

}  // namespace

Kernel fold_factors(Kernel kernel) {
  constexpr std::size_t most_factors = 4;
  const std::vector<bool> is_rough = computed_from_dots(kernel, halves | quarters);
  const Definitions definitions(kernel);
  for (Op& stage : kernel.body.ops) {
    if (stage.code != Opcode::grid) continue;
    // A larger or a smaller one could take a tile out of range.
    std::set<double> factors;
    walk(stage.blocks[0], [&](const Op& op) {
      if (op.code != Opcode::multiply || !is_rough[op.result()]) return;
      const double factor = definitions.constant(op.operands[1]).value_or(Scalar{}).to_double();
      if (0.5 <= factor && factor <= 2 && factors.size() < most_factors) factors.insert(factor);
    });
    for (const double factor : factors)
      FactorFolder(kernel, stage.blocks[0], factor, is_rough).run();
  }
  return kernel;
}

}  // namespace kiln::ir
