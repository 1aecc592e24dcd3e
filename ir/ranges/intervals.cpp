#include "ir/ranges/intervals.hpp"

#include <array>
#include <utility>
#include <vector>

namespace kiln::ir {

bool Intervals::can_bound(Type type) const {
  constexpr DTypeSet held =
      booleans | signed_integers | DTypeSet{DType::u8, DType::u16, DType::u32};
  return held.contains(kernel_.possible_dtypes(type));
}

ValueRange Intervals::anything(Type type) {
  const DType dtype = type.is_variable() || !can_bound(type) ? DType::i64 : type.dtype;
  return {b_.integer(lowest(dtype)), b_.integer(highest(dtype))};
}

ValueRange Intervals::choose(ValueRange condition, ValueRange first, ValueRange second) {
  const ValueRange either{b_.apply(Opcode::min, {first.low, second.low}),
                          b_.apply(Opcode::max, {first.high, second.high})};
  return select(b_.cast(condition.low, DType::boolean), first,
                select(b_.cast(condition.high, DType::boolean), either, second));
}

ValueRange Intervals::apply(const Op& op, std::span<const ValueRange> operands) {
  const Type type = kernel_.type(op.result());
  const ValueRange x = operands.front();
  const ValueRange y = operands.back();
  if (op.code == Opcode::select) return choose(x, operands[1], y);
  if (op.code == Opcode::cast && type == DType::boolean)
    return compare(Opcode::not_equal, x, {b_.integer(0), b_.integer(0)});
  // A cast to a type variable that may be bool does not wrap.
  if (op.code == Opcode::cast && kernel_.possible_dtypes(type).contains(DType::boolean))
    return anything(type);
  if (is_comparison(op.code)) return compare(op.code, x, y);
  const std::optional<ValueRange> range = compute(op.code, type, x, y);
  return range ? *range : at_points(op, operands);
}

ValueRange Intervals::opposite(ValueRange truth) {
  const Value one = b_.integer(1);
  return {b_.apply(Opcode::subtract, {one, truth.high}),
          b_.apply(Opcode::subtract, {one, truth.low})};
}

ValueRange Intervals::compare(Opcode code, ValueRange x, ValueRange y) {
  switch (code) {
    case Opcode::less:
    case Opcode::less_equal:
      return of_truths(b_.apply(code, {x.high, y.low}), b_.apply(code, {x.low, y.high}));
    case Opcode::greater: return compare(Opcode::less, y, x);
    case Opcode::greater_equal: return compare(Opcode::less_equal, y, x);
    default: break;
  }
  const Value overlap = both(b_.apply(Opcode::less_equal, {x.low, y.high}),
                             b_.apply(Opcode::less_equal, {y.low, x.high}));
  const ValueRange equal = of_truths(both(overlap, both(is_point(x), is_point(y))), overlap);
  return code == Opcode::equal ? equal : opposite(equal);
}

std::optional<ValueRange> Intervals::compute(Opcode code, Type type, ValueRange x, ValueRange y) {
  const auto pairwise = [&](Opcode how, ValueRange a, ValueRange b) {
    return ValueRange{b_.apply(how, {a.low, b.low}), b_.apply(how, {a.high, b.high})};
  };
  const auto are_within = [&](int bits) { return both(is_within(x, bits), is_within(y, bits)); };
  const auto is_above = [&](Value value, int least) {
    return b_.apply(Opcode::less, {b_.integer(least), value});
  };
  const auto negated = [&] {
    return ValueRange{b_.apply(Opcode::negate, {x.high}), b_.apply(Opcode::negate, {x.low})};
  };
  switch (code) {
    case Opcode::logical_not: return opposite(x);
    case Opcode::logical_and:
    case Opcode::min: return pairwise(Opcode::min, x, y);
    case Opcode::logical_or:
    case Opcode::max: return pairwise(Opcode::max, x, y);
    case Opcode::cast: return checked(x, b_.boolean(true), type);
    case Opcode::add: return checked(pairwise(code, x, y), are_within(62), type);
    case Opcode::subtract: return checked(pairwise(code, x, {y.high, y.low}), are_within(62), type);
    case Opcode::negate: return checked(negated(), is_within(x, 62), type);
    case Opcode::multiply: return checked(at_corners(code, x, y), are_within(31), type);
    case Opcode::divide: return checked(at_corners(code, x, y), is_above(y.low, 0), type);
    case Opcode::remainder: return checked(remainder(x, y), is_above(y.low, 0), type);
    case Opcode::shift_right: return checked(at_corners(code, x, y), is_above(y.low, -1), type);
    case Opcode::abs: {
      const ValueRange larger = pairwise(Opcode::max, x, negated());
      return checked({b_.apply(Opcode::max, {larger.low, b_.integer(0)}), larger.high},
                     is_within(x, 62), type);
    }
    default: return std::nullopt;
  }
}

// The divisor is positive. While the quotient stays the same, a remainder grows with its dividend.
ValueRange Intervals::remainder(ValueRange x, ValueRange y) {
  const Value zero = b_.integer(0);
  const Value most = b_.apply(Opcode::subtract, {y.high, b_.integer(1)});
  const ValueRange whole{
      b_.apply(Opcode::min,
               {zero, b_.apply(Opcode::max, {x.low, b_.apply(Opcode::negate, {most})})}),
      b_.apply(Opcode::max, {zero, b_.apply(Opcode::min, {x.high, most})})};
  const auto by_divisor = [&](Opcode code) {
    return ValueRange{b_.apply(code, {x.low, y.low}), b_.apply(code, {x.high, y.low})};
  };
  return select(both(is_point(y), is_point(by_divisor(Opcode::divide))),
                by_divisor(Opcode::remainder), whole);
}

ValueRange Intervals::at_corners(Opcode code, ValueRange x, ValueRange y) {
  const Value first = b_.apply(code, {x.low, y.low});
  ValueRange range{first, first};
  for (const auto [a, b] :
       std::array<ValueRange, 3>{{{x.low, y.high}, {x.high, y.low}, {x.high, y.high}}}) {
    const Value corner = b_.apply(code, {a, b});
    range = {b_.apply(Opcode::min, {range.low, corner}),
             b_.apply(Opcode::max, {range.high, corner})};
  }
  return range;
}

ValueRange Intervals::at_points(const Op& op, std::span<const ValueRange> operands) {
  const Type type = kernel_.type(op.result());
  Value are_points = b_.boolean(true);
  std::vector<Value> points;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    are_points = both(are_points, is_point(operands[i]));
    points.push_back(b_.cast(operands[i].low, kernel_.type(op.operands[i])));
  }
  // The interpreter reports a scalar's read outside its tensor, so only points are read.
  if (op.code == Opcode::load && op.is_masked) points.back() = both(points.back(), are_points);
  if (op.code == Opcode::load && !op.is_masked) points.push_back(are_points);
  Op& copy = b_.add(op.code, type, std::move(points));
  copy.parameter = op.parameter;
  copy.is_masked = op.code == Opcode::load;
  const Value exact = b_.cast(copy.result(), DType::i64);
  return select(are_points, {exact, exact}, anything(type));
}

ValueRange Intervals::checked(ValueRange range, Value is_valid, Type type) {
  for (const Value end : {range.low, range.high}) {
    const Value kept = b_.cast(b_.cast(end, type), DType::i64);
    is_valid = both(is_valid, b_.apply(Opcode::equal, {kept, end}));
  }
  return select(is_valid, range, anything(type));
}

Value Intervals::is_within(ValueRange x, int bits) {
  const WideInt limit = WideInt{1} << bits;
  return both(b_.apply(Opcode::less, {b_.integer(-limit), x.low}),
              b_.apply(Opcode::less, {x.high, b_.integer(limit)}));
}

}  // namespace kiln::ir
