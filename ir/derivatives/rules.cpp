// The derivative of each operation.
#include <fmt/format.h>

#include <numbers>

#include "ir/derivatives/reverse.hpp"

namespace kiln::ir::derivatives {
namespace {

[[noreturn]] void refuse(const Op& op) {
  const bool is_on_bits = op.code == Opcode::bitcast || op.code == Opcode::cast;
  fail(op.location,
       is_on_bits ? "a float that is made from another's bits has no derivative"
                  : fmt::format("'{}' has no derivative", info(op.code).spelling),
       "declare the derivative of the function round it, or stop the gradient with detach(x)");
}

}  // namespace

Value Reverse::unit(Type type, Emitter& out) {
  unit_ = out.number(1, wide(kernel_, type));
  unmasked_.insert(unit_);
  return unit_;
}

// An element that a `select` has left out, or that lies outside its tensor, may have any factor.
Value Reverse::scaled(Value adjoint, Value factor, Emitter& out, Opcode how) {
  const Type type = kernel_.type(adjoint);
  factor = out.cast(factor, type);
  const Value product =
      adjoint == unit_ && how == Opcode::multiply ? factor : out.apply(how, {adjoint, factor});
  if (unmasked_.contains(adjoint)) return *unmasked_.insert(product).first;
  const Value guarded =
      out.only(out.apply(Opcode::not_equal, {adjoint, out.number(0, type)}), product);
  if (setting_ != Setting::elementwise) return guarded;
  // This may be differentiated in turn, and an adjoint that passes through 0 still has a slope.
  const Value one = out.number(1, type);
  const Value copy = out.add(Opcode::cast, type, {guarded}).result();
  declarations_.partials[copy] = {{product, one}};
  return copy;
}

/// Equal extremes share their gradient.
Value Reverse::reduction_adjoint(const Op& op, Value adjoint, Emitter& out) {
  Opcode sum = is_row_reduction(op.code) ? Opcode::row_sum : Opcode::column_sum;
  if (is_block_reduction(op.code)) {
    // Each element has its own copy of the result.
    sum = Opcode::block_sum;
    adjoint = out.apply(sum, {adjoint});
  }
  if (combiner_of(op.code) == Opcode::add) return adjoint;
  const Value is_extreme = out.reaches(copies_[op.operands[0]], copies_[op.result()]);
  const Value ties = out.apply(sum, {out.cast(is_extreme, kernel_.type(adjoint))});
  return out.only(is_extreme, out.apply(Opcode::divide, {adjoint, ties}));
}

Value Reverse::operand_adjoint(const Op& op, std::size_t i, Value adjoint, Emitter& out) {
  const Type type = kernel_.type(adjoint);
  const auto operand = [&](std::size_t k) { return copies_[op.operands[k]]; };
  const auto number = [&](double value) { return out.number(value, type); };
  const auto result = [&] { return out.widened(copies_[op.result()]); };
  const auto negated = [&](Value value) {
    const Value opposite = out.apply(Opcode::negate, {value});
    if (unmasked_.contains(value)) unmasked_.insert(opposite);
    return opposite;
  };
  const auto transposed = [&](Value value) { return out.apply(Opcode::transpose, {value}); };
  if (is_reduction(op.code) || is_block_reduction(op.code))
    return reduction_adjoint(op, adjoint, out);
  switch (op.code) {
    case Opcode::add:
    case Opcode::approximable:
    case Opcode::broadcast:
    case Opcode::sum_to: return adjoint;
    case Opcode::cast: return is_real(kernel_, kernel_.type(op.operands[0])) ? adjoint : no_value;
    case Opcode::negate: return negated(adjoint);
    case Opcode::subtract: return i == 0 ? adjoint : negated(adjoint);
    case Opcode::multiply:
    case Opcode::fma: return i == 2 ? adjoint : scaled(adjoint, operand(1 - i), out);
    case Opcode::divide: {
      const Value quotient = scaled(adjoint, operand(1), out, Opcode::divide);
      return i == 0 ? quotient : scaled(quotient, out.apply(Opcode::negate, {result()}), out);
    }
    case Opcode::sqrt: return scaled(adjoint, out.times(number(2), result()), out, Opcode::divide);
    case Opcode::fast_exp2:
      return scaled(adjoint, out.times(number(std::numbers::ln2), result()), out);
    case Opcode::fast_log2:
      return scaled(adjoint, out.times(number(std::numbers::ln2), operand(0)), out, Opcode::divide);
    case Opcode::fast_tanh: {
      const Value minus = out.apply(Opcode::negate, {result()});
      return scaled(adjoint, out.apply(Opcode::fma, {result(), minus, number(1)}), out);
    }
    case Opcode::abs: {
      const Value x = out.widened(operand(0));
      const Value positive = out.only(out.apply(Opcode::greater, {x, number(0)}), adjoint);
      return out.apply(Opcode::select, {out.apply(Opcode::less, {x, number(0)}),
                                        out.apply(Opcode::negate, {adjoint}), positive});
    }
    case Opcode::min:
    case Opcode::max: {
      const Opcode loses = op.code == Opcode::max ? Opcode::less : Opcode::greater;
      return out.apply(Opcode::select,
                       {out.equal(operand(0), operand(1)), out.times(adjoint, number(0.5)),
                        out.apply(Opcode::select, {out.apply(loses, {operand(i), operand(1 - i)}),
                                                   number(0), adjoint})});
    }
    case Opcode::select:
      return out.apply(Opcode::select,
                       {operand(0), i == 1 ? adjoint : number(0), i == 1 ? number(0) : adjoint});
    case Opcode::transpose: return transposed(adjoint);
    case Opcode::gather: {
      if (i > 0) return no_value;
      const auto size = [&](Opcode query) {
        return out.add(query, DType::i32, {operand(0)}).result();
      };
      const std::vector operands{shaped(adjoint, op.result(), out), operand(1), operand(2),
                                 size(Opcode::rows_of), size(Opcode::columns_of)};
      return out.add(Opcode::scatter_add, type, operands).result();
    }
    case Opcode::scatter_add:
      if (i > 0) return no_value;
      return out
          .add(Opcode::gather, type, {shaped(adjoint, op.result(), out), operand(1), operand(2)})
          .result();
    case Opcode::dot: {
      if (i == 2) return adjoint;
      const Value whole = shaped(adjoint, op.result(), out);
      // A gradient would not survive rounding to 8 bits.
      Type factor = kernel_.type(op.operands[0]);
      if (const DTypeSet possible = kernel_.possible_dtypes(factor);
          (possible & quarters) != DTypeSet{}) {
        factor = quarters.contains(possible) ? DType::bf16 : DType::f32;
      }
      const Value own = out.cast(whole, factor);
      // As in `scaled`, for the rows or the columns of the result that count for nothing.
      const Value size = out.apply(i == 0 ? Opcode::column_sum : Opcode::row_sum,
                                   {out.apply(Opcode::abs, {whole})});
      const Value other = transposed(out.only(out.apply(Opcode::not_equal, {size, number(0)}),
                                              out.cast(operand(1 - i), factor)));
      return out.apply(Opcode::dot, {i == 0 ? own : other, i == 0 ? other : own, number(0)});
    }
    default: return no_value;
  }
}

void Reverse::reverse_operation(const Op& op, Value adjoint, Adjoints& adjoints, Emitter& out) {
  if (const std::vector<Partial>* partials = declarations_.partials_of(op)) {
    for (const auto& [input, factor] : *partials) {
      if (active_.contains(input))
        pass(input, scaled(adjoint, copies_[factor], out), adjoints, out);
    }
    return;
  }
  if (setting_ == Setting::elementwise && !is_arithmetic(op.code)) {
    fail(op.location, fmt::format("'derivative' works element by element, but '{}' mixes elements",
                                  info(op.code).spelling));
  }
  const bool follows_first = op.code == Opcode::sum_to || op.code == Opcode::approximable;
  for (std::size_t i = 0; i < (follows_first ? 1 : op.operands.size()); ++i) {
    if (!active_.contains(op.operands[i])) continue;
    const Value amount = operand_adjoint(op, i, adjoint, out);
    if (amount == no_value) refuse(op);
    pass(op.operands[i], amount, adjoints, out);
  }
}

}  // namespace kiln::ir::derivatives
