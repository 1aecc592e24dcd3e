#include <algorithm>
#include <bit>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>

#include "ir/passes/bounds.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

/// Every value keeps its number, so the analysis stays true while the operations change.
class IndexSimplifier {
 public:
  IndexSimplifier(Kernel& kernel, const Specialization& specialization)
      : kernel_(kernel),
        analysis_(kernel, specialization),
        bounds_(kernel, specialization, analysis_) {}

  bool expand(Op& op, Builder& builder) {
    // The analysis finds an `|` exact only if its operands have no bit in common.
    if ((op.code == Opcode::bit_or || op.code == Opcode::bit_xor) &&
        !analysis_[op.result()].may_overflow) {
      op.code = Opcode::add;
    }
    if (op.is_masked) trim_mask(op, builder);
    if (op.code == Opcode::load) loads_[op.result()] = op;
    if (!is_arithmetic(op.code) || op.operands.empty()) return false;
    const Value same = op.code == Opcode::select ? unmasked_load(op)
                       : op.code == Opcode::cast ? unrounded_integer(op, builder)
                                                 : decide(op, builder);
    if (same == no_value) return cheapen(op, builder);
    const auto [rows, columns] = kernel_.shape(op.result());
    if (kernel_.shape(same) == kernel_.shape(op.result())) {
      builder.add(Opcode::cast, {same});
    } else {
      const Value height = builder.integer(rows, DType::i32);
      builder.add(Opcode::broadcast, {same, height, builder.integer(columns, DType::i32)});
    }
    builder.rename_last(op.result());
    return true;
  }

 private:
  static constexpr std::size_t most_terms = 16;

  /// An integer that has come through a 16-bit float, which holds all of its range.
  Value unrounded_integer(const Op& cast, Builder& builder) const {
    const DType half = kernel_.dtype(cast.operands[0]);
    const Definitions::Definition& rounding = analysis_.definitions()[cast.operands[0]];
    if (!is_half(half) || rounding.code != Opcode::cast) return no_value;
    const Definitions::Definition& widening = analysis_.definitions()[rounding.operands[0]];
    if (widening.code != Opcode::cast || is_float(kernel_.dtype(widening.operands[0])))
      return no_value;
    const Interval range = analysis_[widening.operands[0]].range;
    const int most = half == DType::f16 ? 2048 : 256;
    if (range.low < -most || range.high > most) return no_value;
    return builder.cast(rounding.operands[0], kernel_.type(cast.result()));
  }

  /// What a comparison, or a clamp, gives throughout its operands' ranges.
  Value decide(const Op& op, Builder& builder) const {
    if (!is_integer(kernel_.dtype(op.operands[0]))) return no_value;
    const Interval a = analysis_[op.operands[0]].range;
    const Interval b = analysis_[op.operands.back()].range;
    const Interval result = analysis_[op.result()].range;
    switch (op.code) {
      case Opcode::less:
      case Opcode::less_equal:
        return result.low == result.high ? builder.boolean(result.low != 0) : no_value;
      case Opcode::min:
      case Opcode::max:
        if (a.high > b.low && b.high > a.low) return no_value;
        return op.operands[(a.high <= b.low) == (op.code == Opcode::min) ? 0 : 1];
      case Opcode::remainder: return a.low >= 0 && a.high < b.low ? op.operands[0] : no_value;
      default: return no_value;
    }
  }

  /// The terms of a conjunction that can fail where the access lies within its tensor.
  [[nodiscard]] std::vector<Value> terms_beyond(const Op& access, Value mask) const {
    std::vector<Bound> bounds;
    for (std::size_t axis = 0; axis < indices_of(access).size(); ++axis) {
      if (std::optional<Bound> bound = bounds_.of(access, axis))
        bounds.push_back(*std::move(bound));
    }
    std::vector<Value> terms{mask};
    std::vector<Value> beyond;
    for (std::size_t i = 0; i < terms.size(); ++i) {
      const Value term = terms[i];
      const Definitions::Definition& made = analysis_.definitions()[term];
      const auto implies = [&](const Bound& bound) { return bounds_.implies(bound, term); };
      if (made.code == Opcode::logical_and && terms.size() < most_terms) {
        terms.insert(terms.end(), made.operands.begin(), made.operands.end());
      } else if (std::ranges::none_of(bounds, implies)) {
        beyond.push_back(term);
      }
    }
    return beyond;
  }

  void trim_mask(Op& access, Builder& builder) const {
    const std::span<const Value> indices = indices_of(access);
    Value& mask = access.operands[indices.size()];
    const Shape shape = kernel_.shape_of_all(indices);
    if ((shape | kernel_.shape(mask)) != shape) return;
    const std::vector<Value> terms = terms_beyond(access, mask);
    mask = builder.boolean(true);
    for (const Value term : terms) mask = builder.apply(Opcode::logical_and, {mask, term});
    if (!terms.empty()) return;
    access.operands.erase(access.operands.begin() + std::ssize(indices));
    access.is_masked = false;
  }

  /// The load that a `select` only zeroes outside its tensor.
  [[nodiscard]] Value unmasked_load(const Op& select) const {
    const auto load = loads_.find(select.operands[1]);
    const std::optional<Scalar> other = analysis_.definitions().constant(select.operands[2]);
    const bool is_idle = load != loads_.end() && other && other->bits == 0 &&
                         terms_beyond(load->second, select.operands[0]).empty();
    return is_idle ? load->first : no_value;
  }

  [[nodiscard]] bool is_wide(Value value) const {
    const DType dtype = kernel_.dtype(value);
    return is_integer(dtype) && size_of(dtype) >= 4 && dtype != DType::i32;
  }

  /// Whether it works on a tile of another type, and i32 would hold all the numbers.
  [[nodiscard]] bool can_narrow(const Op& op) const {
    const bool may_overflow =
        op.code == Opcode::add || op.code == Opcode::subtract || op.code == Opcode::multiply;
    const bool is_exact = is_comparison(op.code) || op.code == Opcode::divide ||
                          op.code == Opcode::remainder || op.code == Opcode::min ||
                          op.code == Opcode::max || op.code == Opcode::select ||
                          (may_overflow && !analysis_[op.result()].may_overflow);
    const auto fits = [&](Value value) { return analysis_[value].range.fits(DType::i32); };
    return is_exact && kernel_.shape(op.result()).is_tile() && is_wide(op.operands.back()) &&
           fits(op.result()) && std::ranges::all_of(op.operands, fits);
  }

  /// k, if it divides a number that is not negative by 2^k.
  [[nodiscard]] std::optional<int> shift_of(const Op& op) const {
    if ((op.code != Opcode::divide && op.code != Opcode::remainder) ||
        !is_integer(kernel_.dtype(op.result())) || analysis_[op.operands[0]].range.low < 0) {
      return std::nullopt;
    }
    const WideInt size =
        analysis_.definitions().constant(op.operands[1]).value_or(Scalar{}).to_integer();
    const auto bits = static_cast<std::uint64_t>(size);
    if (size <= 0 || size > 1 << 30 || !std::has_single_bit(bits)) return std::nullopt;
    return std::countr_zero(bits);
  }

  bool cheapen(const Op& op, Builder& builder) const {
    const bool narrows = can_narrow(op);
    const std::optional<int> shift = shift_of(op);
    if (!narrows && !shift) return false;
    Opcode code = op.code;
    std::vector<Value> operands = op.operands;
    for (Value& operand : operands) {
      if (narrows && is_wide(operand)) operand = builder.cast(operand, DType::i32);
    }
    if (shift && !kernel_.shape(operands[1]).is_tile()) {
      const bool is_quotient = code == Opcode::divide;
      code = is_quotient ? Opcode::shift_right : Opcode::bit_and;
      operands[1] =
          builder.integer(is_quotient ? *shift : (1 << *shift) - 1, kernel_.dtype(operands[0]));
    }
    builder.add(Opcode::cast, {builder.apply(code, operands)}).results = op.results;
    return true;
  }

  Kernel& kernel_;
  IndexAnalysis analysis_;
  Bounds bounds_;
  std::unordered_map<Value, Op> loads_;
};

}  // namespace

Kernel simplify_indices(Kernel kernel, const Specialization& specialization) {
  IndexSimplifier simplifier(kernel, specialization);
  for (Op& stage : kernel.body.ops) {
    if (stage.code != Opcode::grid) continue;
    rewrite(kernel, stage.blocks[0],
            [&](Op& op, Builder& builder) { return simplifier.expand(op, builder); });
  }
  return kernel;
}

}  // namespace kiln::ir
