#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "ir/passes/canonical_rules.hpp"

namespace kiln::ir {
namespace {

class ConditionRules {
 public:
  explicit ConditionRules(Rewriter& rewriter)
      : rewriter_(rewriter), definitions_(rewriter.definitions()) {}

  bool apply(Op& op) {
    std::vector<Value>& in = op.operands;
    switch (op.code) {
      case Opcode::greater:
      case Opcode::greater_equal:
        op.code = op.code == Opcode::greater ? Opcode::less : Opcode::less_equal;
        std::swap(in[0], in[1]);
        [[fallthrough]];
      case Opcode::less:
      case Opcode::less_equal: return split_comparison(op, 0) || split_comparison(op, 1);
      case Opcode::equal:
      case Opcode::not_equal: return compare_with_truth(op);
      case Opcode::logical_not:
        return can_negate(in[0]) && rewriter_.replace(op.result(), negate(in[0]));
      case Opcode::select: orient_select(op); return join_masks(op);
      default: return false;
    }
  }

 private:
  [[nodiscard]] DType dtype(Value value) const { return rewriter_.kernel().dtype(value); }
  [[nodiscard]] bool is_tile(Value value) const { return rewriter_.shape(value).is_tile(); }

  [[nodiscard]] bool can_negate(Value condition) const {
    int budget = most_parts;
    return can_negate(condition, budget);
  }

  /// A comparison of floats has no opposite, because of NaN.
  bool can_negate(Value condition, int& budget) const {
    const Definitions::Definition& made = definitions_[condition];
    if (made.code == Opcode::logical_and || made.code == Opcode::logical_or) {
      return is_tile(condition) && --budget > 0 &&
             std::ranges::all_of(made.operands, [&](Value part) {
               return !is_tile(part) || can_negate(part, budget);
             });
    }
    return made.code == Opcode::logical_not ||
           (is_comparison(made.code) && !is_float(dtype(made.operands[0])));
  }

  Value opposite(Value condition) { return rewriter_.make(Opcode::logical_not, {condition}); }

  Value negate(Value condition) {
    const Definitions::Definition& made = definitions_[condition];
    const Value a = made.operands.front();
    const Value b = made.operands.back();
    switch (made.code) {
      case Opcode::logical_not: return a;
      case Opcode::less: return rewriter_.make(Opcode::less_equal, {b, a});
      case Opcode::less_equal: return rewriter_.make(Opcode::less, {b, a});
      // These two come from outside the grid.
      case Opcode::greater: return rewriter_.make(Opcode::less_equal, {a, b});
      case Opcode::greater_equal: return rewriter_.make(Opcode::less, {a, b});
      case Opcode::equal: return rewriter_.make(Opcode::not_equal, {a, b});
      case Opcode::not_equal: return rewriter_.make(Opcode::equal, {a, b});
      default:
        return rewriter_.make(
            made.code == Opcode::logical_and ? Opcode::logical_or : Opcode::logical_and,
            {opposite(a), opposite(b)});
    }
  }

  /// What fills in is the smaller operand, or one that is made from the other.
  void orient_select(Op& op) {
    std::vector<Value>& in = op.operands;
    if (definitions_[in[0]].code == Opcode::logical_not)
      in = {definitions_[in[0]].operands[0], in[2], in[1]};
    const bool fills_first = rank_of(rewriter_, in[1]) < rank_of(rewriter_, in[2]) ||
                             (rank_of(rewriter_, in[1]) == rank_of(rewriter_, in[2]) &&
                              std::ranges::count(definitions_[in[1]].operands, in[2]) > 0);
    if (fills_first && can_negate(in[0])) in = {negate(in[0]), in[2], in[1]};
  }

  /// `select(a, b, false)` is `a and b`, and so on.
  bool join_masks(const Op& select) {
    if (dtype(select.result()) != DType::boolean) return false;
    for (const std::size_t arm : {2, 1}) {
      const std::optional<Scalar> fixed = definitions_.constant(select.operands[arm]);
      if (!fixed) continue;
      const bool is_true = fixed->bits != 0;
      const Value condition = select.operands[0];
      return rewriter_.replace(
          select.result(), rewriter_.make(is_true ? Opcode::logical_or : Opcode::logical_and,
                                          {is_true == (arm == 1) ? condition : opposite(condition),
                                           select.operands[3 - arm]}));
    }
    return false;
  }

  bool compare_with_truth(const Op& op) {
    const std::optional<Scalar> truth = definitions_.constant(op.operands[1]);
    if (!truth || truth->dtype != DType::boolean) return false;
    const bool keeps = (truth->bits != 0) == (op.code == Opcode::equal);
    return rewriter_.replace(op.result(), keeps ? op.operands[0] : opposite(op.operands[0]));
  }

  /// Whether it may grow evenly along both axes, as only sums and multiples of indices can.
  [[nodiscard]] bool may_be_affine(Value value, int& budget) const {
    constexpr std::array sums{Opcode::add,      Opcode::subtract, Opcode::negate, Opcode::bit_or,
                              Opcode::multiply, Opcode::bit_xor,  Opcode::cast};
    const Definitions::Definition& made = definitions_[value];
    if (!is_tile(value) || is_tile_index(made.code)) return true;
    return --budget > 0 && std::ranges::count(sums, made.code) > 0 &&
           std::ranges::all_of(made.operands,
                               [&](Value operand) { return may_be_affine(operand, budget); });
  }

  /// Splitting an `abs` costs an operation, which only terms that ranges can decide repay.
  [[nodiscard]] bool is_extreme(Value value) const {
    const Definitions::Definition& made = definitions_[value];
    int budget = most_parts;
    return is_tile(value) && is_signed(dtype(value)) &&
           (made.code == Opcode::min || made.code == Opcode::max ||
            (made.code == Opcode::abs && may_be_affine(made.operands[0], budget)));
  }

  [[nodiscard]] bool has_few_extremes(Value value, int& budget) const {
    const auto has_few = [&](Value operand) { return has_few_extremes(operand, budget); };
    return !is_extreme(value) ||
           (--budget > 0 && std::ranges::all_of(definitions_[value].operands, has_few));
  }

  /// `max(a, b) < c` is `a < c and b < c`, whose terms ranges can decide. `abs(a)` is `max(a, -a)`.
  bool split_comparison(const Op& op, std::size_t side) {
    int budget = 4;
    const Value extreme = op.operands[side];
    if (!is_extreme(extreme) || !has_few_extremes(extreme, budget)) return false;
    const Definitions::Definition& made = definitions_[extreme];
    std::vector<Value> terms = made.operands;
    if (made.code == Opcode::abs) terms.push_back(rewriter_.make(Opcode::negate, {terms[0]}));
    for (Value& term : terms) {
      std::vector<Value> operands = op.operands;
      operands[side] = term;
      term = rewriter_.make(op.code, operands);
    }
    const bool needs_both = (made.code == Opcode::min) == (side == 1);
    return rewriter_.replace(
        op.result(), rewriter_.make(needs_both ? Opcode::logical_and : Opcode::logical_or, terms));
  }

  Rewriter& rewriter_;
  const Definitions& definitions_;
};

}  // namespace

bool rewrite_conditions(Rewriter& rewriter, Op& op) { return ConditionRules(rewriter).apply(op); }

}  // namespace kiln::ir
