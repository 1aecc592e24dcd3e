#include "ir/passes/index_rules.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <numeric>
#include <optional>

namespace kiln::ir {
namespace {

constexpr std::int64_t largest_factor = 1 << 30;
constexpr std::array both_axes{&IndexFacts::down, &IndexFacts::across};

std::int64_t power_of_two_in(std::int64_t divisor) { return std::gcd(divisor, largest_factor); }

std::int64_t product_of_divisors(std::int64_t a, std::int64_t b) {
  return a * b <= largest_factor ? a * b : power_of_two_in(a * b);
}

/// A tile whose range alone fixes it does not count: part_of() could not work it out.
std::optional<std::int64_t> small_constant(const IndexFacts& x) {
  if (!x.down.is(0) || !x.across.is(0)) return std::nullopt;
  if (x.range.low != x.range.high || x.range.low < -largest_factor || x.range.low > largest_factor)
    return std::nullopt;
  return static_cast<std::int64_t>(x.range.low);
}

/// Takes on `exact` as its range, or allows for wrapping around, which only a power of two
/// survives.
IndexFacts within(IndexFacts x, Interval exact, DType dtype) {
  x.may_overflow = !exact.fits(dtype);
  x.range = x.may_overflow ? range_of(dtype) : exact;
  if (!x.may_overflow) return x;
  x.may_wrap = true;
  for (const auto axis : both_axes) (x.*axis).divisor = power_of_two_in((x.*axis).divisor);
  return x;
}

IndexFacts sum_of(IndexFacts result, const IndexFacts& a, const IndexFacts& b, int sign,
                  DType dtype) {
  for (const auto axis : both_axes) {
    const std::int64_t length = std::gcd((a.*axis).length, (b.*axis).length);
    const AxisFacts x = (a.*axis).in_groups_of(length);
    const AxisFacts y = (b.*axis).in_groups_of(length);
    result.*axis = {
        length, x.step + sign * y.step, std::gcd(x.divisor, y.divisor),
        (x.counts_groups && (b.*axis).is(0)) || (y.counts_groups && (a.*axis).is(0) && sign > 0)};
  }
  result.may_wrap = a.may_wrap || b.may_wrap;
  const Interval term = sign > 0 ? b.range : Interval{-b.range.high, -b.range.low};
  return within(result, {a.range.low + term.low, a.range.high + term.high}, dtype);
}

IndexFacts product_of(IndexFacts result, const IndexFacts& a, const IndexFacts& b, DType dtype) {
  if (small_constant(a) && !small_constant(b)) return product_of(result, b, a, dtype);
  const std::optional<std::int64_t> factor = small_constant(b);
  for (const auto axis : both_axes) {
    AxisFacts& made = result.*axis;
    if (factor && std::abs((a.*axis).step * *factor) <= largest_factor)
      made = {(a.*axis).length, (a.*axis).step * *factor};
    made.divisor = product_of_divisors((a.*axis).in_groups_of(made.length).divisor,
                                       (b.*axis).in_groups_of(made.length).divisor);
  }
  result.may_wrap = a.may_wrap;
  // Two u64s could overflow even a WideInt.
  const WideInt most = highest(DType::i64);
  if (a.range.high > most || b.range.high > most) return within(result, {-1, most * 4}, dtype);
  const auto [low, high] = std::minmax({a.range.low * b.range.low, a.range.low * b.range.high,
                                        a.range.high * b.range.low, a.range.high * b.range.high});
  return within(result, {low, high}, dtype);
}

/// The length of the groups in which a value that counts up does not cross a multiple of `size`.
std::int64_t unbroken_length(const AxisFacts& x, std::int64_t size) {
  return std::gcd(std::gcd(x.length, size), x.divisor);
}

/// x / size, rounded down.
IndexFacts quotient_of(IndexFacts result, const IndexFacts& x, std::int64_t size) {
  for (const auto axis : both_axes) {
    const AxisFacts& along = x.*axis;
    if (along.step == 0 && along.divisor % size == 0) (result.*axis).divisor = along.divisor / size;
    if (along.step != 1 || x.may_wrap) continue;
    const std::int64_t length = unbroken_length(along, size);
    result.*axis = {length, 0, 1, length == size && along.length == 0};
  }
  const auto floor = [&](WideInt n) { return n / size - (n % size < 0 ? 1 : 0); };
  result.range = {floor(x.range.low), floor(x.range.high)};
  return result;
}

/// The steps and divisors of x % y, rounded down, for any scalar y that `size` divides.
IndexFacts remainder_of(IndexFacts result, const IndexFacts& x, std::int64_t size) {
  for (const auto axis : both_axes) {
    const AxisFacts& along = x.*axis;
    if (along.step == 0) (result.*axis).divisor = std::gcd(along.divisor, size);
    if (along.step != 1 || x.may_wrap) continue;
    const std::int64_t length = unbroken_length(along, size);
    result.*axis = {length, length > 1 ? 1 : 0, length};
  }
  return result;
}

/// Where x / y is constant, for the same y.
IndexFacts level_groups_of(IndexFacts result, const IndexFacts& x, std::int64_t size) {
  for (const auto axis : both_axes) {
    if ((x.*axis).step == 1 && !x.may_wrap) (result.*axis).length = unbroken_length(x.*axis, size);
  }
  return result;
}

IndexFacts division_of(Opcode code, IndexFacts result, const IndexFacts& a, const IndexFacts& b) {
  const std::int64_t size = small_constant(b).value_or(0);
  const bool is_quotient = code == Opcode::divide;
  if (is_quotient && size > 0 && a.range.low >= 0) return quotient_of(result, a, size);
  if (a.range.low >= 0 && b.down.is(0) && b.across.is(0) && b.divisor() > 0)
    result = (is_quotient ? level_groups_of : remainder_of)(result, a, b.divisor());
  // Neither is larger than the dividend, and `x % 0` is x.
  const Interval smaller{std::min<WideInt>(a.range.low, 0), std::max<WideInt>(a.range.high, 0)};
  if (is_quotient && size > 0) {
    result.range = {a.range.low / size, a.range.high / size};
  } else if (!is_quotient || b.range.low >= 0) {
    result.range = smaller;
  }
  if (!is_quotient && b.range.low > 0) {
    result.range = {std::max(smaller.low, 1 - b.range.high),
                    std::min(smaller.high, b.range.high - 1)};
  }
  return result;
}

IndexFacts cast_of(IndexFacts result, const IndexFacts& x, DType from, DType to) {
  if (!is_integer(from)) return from == DType::boolean ? within(result, x.range, to) : result;
  if (size_of(to) < 4 || (x.may_wrap && size_of(to) > size_of(from)))
    return x.range.fits(to) ? within(result, x.range, to) : result;
  const int depth = result.depth;
  result = within(x, x.range, to);
  result.depth = depth;
  return result;
}

/// `below < limit` is constant over a group that counts up from a multiple of what divides both.
IndexFacts comparison_of(IndexFacts result, const IndexFacts& below, const IndexFacts& limit) {
  result.range = {below.range.high < limit.range.low ? 1 : 0,
                  below.range.low < limit.range.high ? 1 : 0};
  for (const auto axis : both_axes) {
    if ((below.*axis).step != 1 || !(limit.*axis).is(0) || below.may_wrap) continue;
    const std::int64_t length = unbroken_length(below.*axis, (limit.*axis).divisor);
    if (length > 1) (result.*axis).length = length;
  }
  return result;
}

IndexFacts opposite_of(IndexFacts condition) {
  condition.range = {1 - condition.range.high, 1 - condition.range.low};
  return condition;
}

IndexFacts choice_of(IndexFacts result, const IndexFacts& condition, const IndexFacts& a,
                     const IndexFacts& b) {
  for (const auto axis : both_axes) {
    const AxisFacts& chooser = condition.*axis;
    std::int64_t length = std::gcd(chooser.length, std::gcd((a.*axis).length, (b.*axis).length));
    if (chooser.step != 0 || (a.*axis).step != (b.*axis).step) length = 1;
    const AxisFacts x = (a.*axis).in_groups_of(length);
    result.*axis = {length, x.step, std::gcd(x.divisor, (b.*axis).in_groups_of(length).divisor)};
  }
  result.may_wrap = a.may_wrap || b.may_wrap;
  result.range = either_of(a, b).range;
  return result;
}

IndexFacts extreme_of(Opcode code, IndexFacts result, const IndexFacts& a, const IndexFacts& b) {
  const auto pick = [&](WideInt x, WideInt y) {
    return code == Opcode::min ? std::min(x, y) : std::max(x, y);
  };
  result.range = {pick(a.range.low, b.range.low), pick(a.range.high, b.range.high)};
  result.down.divisor = result.across.divisor = std::gcd(a.divisor(), b.divisor());
  return result;
}

IndexFacts bits_in_both(IndexFacts result, const IndexFacts& a, const IndexFacts& b) {
  const std::int64_t mask = small_constant(b).value_or(-1);
  for (const Interval range : {a.range, b.range}) {
    if (range.low >= 0) result.range = {0, std::min(result.range.high, range.high)};
  }
  if (mask >= 0 && std::has_single_bit(static_cast<std::uint64_t>(mask) + 1))
    return remainder_of(result, a, mask + 1);
  result.down.divisor = result.across.divisor =
      std::max(power_of_two_in(a.divisor()), power_of_two_in(b.divisor()));
  return result;
}

/// Whether `low` has bits only where `high` has none.
bool lies_below(const IndexFacts& low, const IndexFacts& high) {
  return low.range.low >= 0 && low.range.high < power_of_two_in(high.divisor());
}

}  // namespace

AxisFacts AxisFacts::in_groups_of(std::int64_t shorter) const {
  if (shorter == length) return *this;
  return {shorter, shorter == 1 ? 0 : step, std::gcd(divisor, step * shorter)};
}

Interval range_of(DType dtype) {
  return is_float(dtype) ? Interval{0, 1} : Interval{lowest(dtype), highest(dtype)};
}

IndexFacts facts_of_function(DType result, std::span<const IndexFacts> operands) {
  IndexFacts facts{.range = range_of(result), .may_overflow = true};
  for (const IndexFacts& operand : operands) {
    for (const auto axis : both_axes) {
      const AxisFacts& along = operand.*axis;
      (facts.*axis).length = std::gcd((facts.*axis).length, along.step == 0 ? along.length : 1);
    }
    facts.depth = std::max(facts.depth, operand.depth + 1);
  }
  return facts;
}

IndexFacts either_of(const IndexFacts& a, const IndexFacts& b) {
  const AxisFacts along{.divisor = std::gcd(a.divisor(), b.divisor())};
  return {{std::min(a.range.low, b.range.low), std::max(a.range.high, b.range.high)}, along, along};
}

IndexFacts facts_of(Opcode code, DType operand, DType result,
                    std::span<const IndexFacts> operands) {
  const IndexFacts any = facts_of_function(result, operands);
  const IndexFacts& a = operands.front();
  const IndexFacts& b = operands.back();
  if (code == Opcode::cast && is_integer(result)) return cast_of(any, a, operand, result);
  if (code == Opcode::logical_and) return extreme_of(Opcode::min, any, a, b);
  if (code == Opcode::logical_or) return extreme_of(Opcode::max, any, a, b);
  if (!is_integer(operand) || size_of(operand) < 4) return any;
  switch (code) {
    case Opcode::add: return sum_of(any, a, b, 1, result);
    case Opcode::subtract: return sum_of(any, a, b, -1, result);
    case Opcode::negate: return sum_of(any, {{}, {.divisor = 0}, {.divisor = 0}}, a, -1, result);
    case Opcode::multiply: return product_of(any, a, b, result);
    case Opcode::divide:
    case Opcode::remainder: return division_of(code, any, a, b);
    case Opcode::shift_right: {
      const std::int64_t count = small_constant(b).value_or(-1);
      return 0 <= count && count <= 30 ? quotient_of(any, a, std::int64_t{1} << count) : any;
    }
    case Opcode::bit_and: return bits_in_both(any, a, b);
    case Opcode::bit_or:
    case Opcode::bit_xor:
      return lies_below(a, b) || lies_below(b, a) ? sum_of(any, a, b, 1, result) : any;
    case Opcode::min:
    case Opcode::max: return extreme_of(code, any, a, b);
    case Opcode::select: return choice_of(any, a, operands[1], b);
    case Opcode::less: return comparison_of(any, a, b);
    case Opcode::greater: return comparison_of(any, b, a);
    case Opcode::less_equal: return opposite_of(comparison_of(any, b, a));
    case Opcode::greater_equal: return opposite_of(comparison_of(any, a, b));
    default: return any;
  }
}

}  // namespace kiln::ir
