// Canonical form. Besides the rules of canonical_rules.hpp: a tile is broadcast as late as it can
// be, shifts are products, a sum with a dot is that dot's addend, and a mask that is added or
// multiplied in is a `select`.
#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <ranges>
#include <span>
#include <utility>

#include "ir/evaluate.hpp"
#include "ir/passes/canonical_rules.hpp"
#include "ir/passes/passes.hpp"
#include "ir/passes/precision.hpp"

namespace kiln::ir {
namespace {

bool commutes(Opcode code) {
  switch (code) {
    case Opcode::add:
    case Opcode::multiply:
    case Opcode::fma:
    case Opcode::min:
    case Opcode::max:
    case Opcode::equal:
    case Opcode::not_equal:
    case Opcode::logical_and:
    case Opcode::logical_or:
    case Opcode::bit_and:
    case Opcode::bit_or:
    case Opcode::bit_xor: return true;
    default: return false;
  }
}

/// The tiles that reach a dot as a factor, with nothing but arithmetic and transposes on the way.
std::vector<bool> find_factors(const Kernel& kernel) {
  std::vector<const Op*> ops;
  walk(kernel.body, [&](const Op& op) { ops.push_back(&op); });
  std::vector<bool> is_factor(kernel.values.size());
  for (const Op* op : std::views::reverse(ops)) {
    if (op->code == Opcode::dot) {
      is_factor[op->operands[0]] = is_factor[op->operands[1]] = true;
    } else if ((is_pointwise(op->code) || op->code == Opcode::transpose) &&
               is_factor[op->result()]) {
      for (const Value operand : op->operands) is_factor[operand] = true;
    }
  }
  return is_factor;
}

class Canonicalizer {
 public:
  Canonicalizer(Kernel& kernel, const Specialization& specialization)
      : kernel_(kernel),
        specialization_(specialization),
        is_factor_(find_factors(kernel)),
        is_from_dot_(computed_from_dots(kernel, floats | quarters)),
        rewriter_(kernel, [this](Op& op) { return apply(op); }) {}

  void run() { rewriter_.run(); }

 private:
  /// A tile that holds one scalar where a mask is true, and another elsewhere.
  struct Choice {
    Value mask;
    std::array<Value, 2> arms;
  };

  [[nodiscard]] const Definitions& definitions() const { return rewriter_.definitions(); }
  [[nodiscard]] Shape shape(Value value) const { return kernel_.shape(value); }

  bool apply(Op& op) {
    std::vector<Value>& in = op.operands;
    if (broadcast_afterwards(op)) return true;
    if (commutes(op.code) &&
        std::pair(rank_of(rewriter_, in[0]), in[1]) < std::pair(rank_of(rewriter_, in[1]), in[0])) {
      std::swap(in[0], in[1]);
    }
    const bool spreads = op.code == Opcode::broadcast || is_reduction(op.code);
    if (spreads && shape(in[0]) == shape(op.result())) return rewriter_.replace(op.result(), in[0]);
    if (fold_choice(op)) return true;
    switch (op.code) {
      case Opcode::row_index:
      case Opcode::column_index:
        return !shape(op.result()).is_tile() &&
               rewriter_.replace(op.result(), rewriter_.constant({DType::i32, 0}));
      case Opcode::cast: return undo_cast(op);
      case Opcode::fast_divide: return divide_by_multiplying(op);
      case Opcode::shift_left: return shift_by_multiplying(op);
      case Opcode::add:
      case Opcode::subtract:
        return absorb_negation(op) || mask_by_select(op) || accumulate_in_dot(op);
      case Opcode::min:
      case Opcode::multiply: return mask_by_select(op);
      case Opcode::fma: return accumulate_in_dot(op);
      case Opcode::load:
        return op.result() < is_factor_.size() && is_factor_[op.result()] &&
               load_along_rows(rewriter_, op, specialization_);
      default: return rewrite_conditions(rewriter_, op) || rewrite_transposes(rewriter_, op);
    }
  }

  /// Operands repeat by themselves. An access keeps its shape, which says how often it happens.
  bool broadcast_afterwards(Op& op) {
    if (!is_pointwise(op.code) && op.code != Opcode::load && op.code != Opcode::store) return false;
    const std::size_t count = op.operands.size() - (op.code == Opcode::store ? 1 : 0);
    std::vector<Value> plain = op.operands;
    for (Value& operand : std::span(plain).first(count)) {
      if (definitions()[operand].code == Opcode::broadcast)
        operand = definitions()[operand].operands[0];
    }
    const Shape smaller = kernel_.shape_of_all(std::span(plain).first(count));
    if (op.code == Opcode::broadcast ||
        smaller == kernel_.shape_of_all(std::span(op.operands).first(count))) {
      op.operands = plain;
      return false;
    }
    return is_pointwise(op.code) &&
           rewriter_.replace(op.result(), rewriter_.make({.code = op.code, .operands = plain},
                                                         kernel_.type(op.result()), smaller));
  }

  /// A cast to a type that holds every value, and back again.
  bool undo_cast(const Op& op) {
    const Definitions::Definition& made = definitions()[op.operands[0]];
    if (made.code != Opcode::cast) return false;
    const DType wide = kernel_.dtype(op.operands[0]);
    const DType own = kernel_.dtype(op.result());
    const bool holds_all = is_integer(own) ? is_integer(wide) && size_of(wide) >= size_of(own)
                                           : is_float(wide) && size_of(wide) > size_of(own);
    return holds_all && kernel_.dtype(made.operands[0]) == own &&
           rewriter_.replace(op.result(), made.operands[0]);
  }

  /// `a + -b` is `a - b`.
  bool absorb_negation(const Op& op) {
    for (std::size_t side = 2; side-- > (op.code == Opcode::add ? 0 : 1);) {
      const Definitions::Definition& made = definitions()[op.operands[side]];
      if (made.code != Opcode::negate) continue;
      const Opcode other = op.code == Opcode::add ? Opcode::subtract : Opcode::add;
      return rewriter_.replace(op.result(),
                               rewriter_.make(other, {op.operands[1 - side], made.operands[0]}));
    }
    return false;
  }

  std::optional<Choice> choice(Value value) {
    const Definitions::Definition& made = definitions()[value];
    const std::vector<Value>& in = made.operands;
    if (!shape(value).is_tile()) return std::nullopt;
    if (made.code == Opcode::select && !shape(in[1]).is_tile() && !shape(in[2]).is_tile())
      return Choice{in[0], {in[1], in[2]}};
    if (made.code != Opcode::cast || kernel_.dtype(in[0]) != DType::boolean) return std::nullopt;
    const auto number = [&](int count) {
      return rewriter_.constant(Scalar::from_integer(kernel_.dtype(value), count));
    };
    return Choice{in[0], {number(1), number(0)}};
  }

  /// Arithmetic on constants and a choice between constants is such a choice.
  bool fold_choice(const Op& op) {
    const auto varies = [&](Value value) { return !definitions().constant(value); };
    if (!is_arithmetic(op.code) || op.code == Opcode::select ||
        std::ranges::count_if(op.operands, varies) != 1) {
      return false;
    }
    std::optional<Choice> found = choice(*std::ranges::find_if(op.operands, varies));
    if (!found || std::ranges::any_of(found->arms, varies)) return false;
    const DType dtype = kernel_.dtype(op.result());
    const Evaluator evaluate = evaluator(op.code, kernel_.dtype(op.operands.back()), dtype);
    for (Value& arm : found->arms) {
      std::array<std::uint64_t, 3> bits{};
      for (std::size_t i = 0; i < op.operands.size(); ++i) {
        const Value known = varies(op.operands[i]) ? arm : op.operands[i];
        bits[i] = definitions().constant(known).value_or(Scalar{}).bits;
      }
      arm = rewriter_.constant({dtype, evaluate(bits[0], bits[1], bits[2])});
    }
    return rewriter_.replace(
        op.result(), rewriter_.make(Opcode::select, {found->mask, found->arms[0], found->arms[1]}));
  }

  /// `s + select(c, 0, k)` is `select(c, s, s + k)`, which a guard can skip. That keeps a -0, so it
  /// is only for a tile computed from a dot, where the sign of a zero differs between targets.
  bool mask_by_select(const Op& op) {
    const double neutral = op.code == Opcode::min ? HUGE_VAL : op.code == Opcode::multiply ? 1 : 0;
    if (op.result() >= is_from_dot_.size() || !is_from_dot_[op.result()]) return false;
    for (std::size_t side = 2; side-- > (op.code == Opcode::subtract ? 1 : 0);) {
      const Value tile = op.operands[1 - side];
      std::optional<Choice> found = choice(op.operands[side]);
      const auto is_neutral = [&](Value arm) { return definitions().is(arm, neutral); };
      if (!found || std::ranges::none_of(found->arms, is_neutral) ||
          shape(tile) != shape(op.result())) {
        continue;
      }
      for (Value& arm : found->arms)
        arm = is_neutral(arm) ? tile : rewriter_.make(op.code, {tile, arm});
      return rewriter_.replace(
          op.result(),
          rewriter_.make(Opcode::select, {found->mask, found->arms[0], found->arms[1]}));
    }
    return false;
  }

  bool divide_by_multiplying(const Op& op) {
    const double divisor = definitions().constant(op.operands[1]).value_or(Scalar{}).to_double();
    if (divisor == 0 || !std::isnormal(static_cast<float>(1 / divisor))) return false;
    const Value factor = rewriter_.constant(Scalar::from_double(DType::f32, 1 / divisor));
    return rewriter_.replace(op.result(),
                             rewriter_.make(Opcode::multiply, {op.operands[0], factor}));
  }

  bool shift_by_multiplying(const Op& op) {
    const DType dtype = kernel_.dtype(op.result());
    const std::optional<Scalar> count = definitions().constant(op.operands[1]);
    if (!count || count->to_integer() < 0 || count->to_integer() >= bits_of(dtype) - 1)
      return false;
    const Value factor =
        rewriter_.constant(Scalar::from_integer(dtype, WideInt{1} << count->to_integer()));
    return rewriter_.replace(op.result(),
                             rewriter_.make(Opcode::multiply, {op.operands[0], factor}));
  }

  /// Whether it is a dot, or a short chain of them, that adds to 0 and has one use.
  [[nodiscard]] bool is_bare_product(Value value, int length = 1) const {
    const Definitions::Definition& made = definitions()[value];
    return made.code == Opcode::dot && rewriter_.is_temporary(value) &&
           (definitions().is(made.operands[2], 0) ||
            (length < 8 && shape(made.operands[2]) == shape(value) &&
             is_bare_product(made.operands[2], length + 1)));
  }

  /// The same product, added to `sum`.
  Value starting_from(Value sum, Value product) {
    std::vector<Value> operands = definitions()[product].operands;
    operands[2] = definitions().is(operands[2], 0) ? sum : starting_from(sum, operands[2]);
    return rewriter_.make({.code = Opcode::dot, .operands = operands}, kernel_.type(product),
                          shape(product));
  }

  /// `sum + dot(a, b)` is `dot(a, b, sum)`, and `sum - dot(a, b)` is `0 - dot(a, b, -sum)`. Either
  /// way the product needs no registers of its own.
  bool accumulate_in_dot(const Op& op) {
    const std::vector<Value>& in = op.operands;
    const bool is_last = is_bare_product(in.back());
    if (!is_last && (op.code != Opcode::add || !is_bare_product(in[0]))) return false;
    const Value product = is_last ? in.back() : in[0];
    Value sum = is_last ? in[0] : in[1];
    if (shape(sum) != shape(product) || shape(op.result()) != shape(product) ||
        !shape(sum).is_tile())
      return false;
    if (op.code == Opcode::fma) sum = rewriter_.make(Opcode::multiply, {in[0], in[1]});
    if (op.code == Opcode::subtract) sum = rewriter_.make(Opcode::negate, {sum});
    sum = starting_from(sum, product);
    if (op.code == Opcode::subtract)
      sum = rewriter_.make(Opcode::subtract, {rewriter_.constant({kernel_.dtype(sum), 0}), sum});
    return rewriter_.replace(op.result(), sum);
  }

  Kernel& kernel_;
  const Specialization& specialization_;
  std::vector<bool> is_factor_, is_from_dot_;
  Rewriter rewriter_;
};

}  // namespace

Kernel canonicalize(Kernel kernel, const Specialization& specialization) {
  Canonicalizer(kernel, specialization).run();
  return kernel;
}

}  // namespace kiln::ir
