#include "ir/index_deduction.hpp"

#include <algorithm>
#include <cstdint>

namespace kiln::ir {
namespace {

// With more, nothing is deduced, which bounds the time.
constexpr std::size_t most_symbols = 256;

bool is_descending(const Polynomial& stride) { return (Polynomial() - stride).is_positive(); }

Polynomial without_symbol(Polynomial value, int number) {
  std::erase_if(value.terms,
                [&](const auto& term) { return std::ranges::count(term.first, number) > 0; });
  return value;
}

}  // namespace

void IndexDeduction::add_equal(const Polynomial& first, const Polynomial& second) {
  if (std::ranges::count(equal_, Pair{first, second}) > 0) return;
  equal_.push_back({first, second});
  note(first);
  note(second);
}

std::vector<const IndexSymbol*> IndexDeduction::comparisons_in(
    std::span<const Polynomial> conditions) const {
  std::vector<const IndexSymbol*> comparisons;
  std::vector pending(conditions.begin(), conditions.end());
  for (std::size_t next = 0; next < std::min(pending.size(), most_symbols); ++next) {
    const auto& terms = pending[next].terms;
    if (terms.size() != 1 || terms.begin()->first.size() != 1) continue;
    const IndexSymbol& test = symbols_[terms.begin()->first[0]];
    if (test.code == Opcode::logical_and) {
      pending.insert(pending.end(), test.operands.begin(), test.operands.end());
    } else if (test.code && is_comparison(*test.code)) {
      comparisons.push_back(&test);
    }
  }
  return comparisons;
}

void IndexDeduction::add_conditions(std::span<const Polynomial> first,
                                    std::span<const Polynomial> second) {
  const std::array tests{comparisons_in(first), comparisons_in(second)};
  const Polynomial one = Polynomial::constant(1);
  for (const int worker : {0, 1}) {
    std::vector<Polynomial>& facts = not_negative_[worker];
    for (const IndexSymbol* test : tests[worker]) {
      const Polynomial excess = test->operands[0] - test->operands[1];
      if (test->code == Opcode::greater_equal) facts.push_back(excess);
      if (test->code == Opcode::greater) facts.push_back(excess - one);
      if (test->code == Opcode::less_equal) facts.push_back(Polynomial() - excess);
      if (test->code == Opcode::less) facts.push_back(Polynomial() - excess - one);
      if (test->code == Opcode::equal && std::ranges::count(tests[1 - worker], test) > 0)
        add_equal(excess, excess);
    }
  }
}

void IndexDeduction::share_scalars() {
  for (const int number : involved_) {
    if (symbols_[number].is_scalar) agreed_.insert(number);
  }
}

void IndexDeduction::note(const Polynomial& value) {
  for (const auto& [monomial, coefficient] : value.terms) {
    for (const int number : monomial) {
      if (!involved_.insert(number).second) continue;
      for (const Polynomial& operand : symbols_[number].operands) note(operand);
    }
  }
}

void IndexDeduction::run() {
  if (involved_.size() > most_symbols) return;
  for (std::size_t before = SIZE_MAX; before != agreed_.size() + equal_.size();) {
    before = agreed_.size() + equal_.size();
    for (const int number : std::set(involved_)) examine(number);
    for (const Pair& equal : equal_) take_digits(equal);
  }
}

bool IndexDeduction::agrees(const Polynomial& value) const {
  const Polynomial rest = unsettled(value);
  return rest.terms.empty() || std::ranges::any_of(equal_, [&](const Pair& equal) {
           return equal[0] == equal[1] && unsettled(equal[0]) == rest;
         });
}

bool IndexDeduction::is_contradictory() const {
  const auto lies_above = [](const Range& upper, const Range& lower) {
    return std::ranges::any_of(upper.lows, [&](const Polynomial& low) {
      return std::ranges::any_of(lower.highs, [&](const Polynomial& high) {
        return (low - high).as_constant().value_or(0) > 0;
      });
    });
  };
  return std::ranges::any_of(equal_, [&](const Pair& equal) {
    const Range first = range_of(equal[0], 0);
    const Range second = range_of(equal[1], 1);
    return lies_above(first, second) || lies_above(second, first);
  });
}

/// The terms in which the workers may still differ.
Polynomial IndexDeduction::unsettled(Polynomial value) const {
  std::erase_if(value.terms, [&](const auto& term) {
    return std::ranges::all_of(term.first, [&](int number) { return is_agreed(number); });
  });
  return value;
}

/// Each unsettled symbol's factor, if the value is a sum of fixed multiples of them.
std::optional<std::map<int, Polynomial>> IndexDeduction::strides(const Polynomial& value) const {
  std::map<int, Polynomial> result;
  for (const auto& [monomial, coefficient] : unsettled(value).terms) {
    const auto varies = [&](int number) { return !is_fixed(number); };
    if (std::ranges::count_if(monomial, varies) != 1) return std::nullopt;
    Polynomial::Monomial factor = monomial;
    std::erase_if(factor, varies);
    result[*std::ranges::find_if(monomial, varies)].add(factor, coefficient);
  }
  return result;
}

/// What the extents of its symbols allow.
IndexDeduction::Range IndexDeduction::range_of_sum(const Polynomial& value) const {
  const auto parts = strides(value);
  if (!parts) return {};
  const Polynomial settled = value - unsettled(value);
  Range range{{settled}, {settled}};
  for (const auto& [number, stride] : *parts) {
    const std::optional<Polynomial>& extent = symbols_[number].extent;
    if (!extent) return {};
    std::vector<Polynomial>& far_ends = is_descending(stride) ? range.lows : range.highs;
    if (!agrees(*extent)) far_ends.clear();
    for (Polynomial& end : far_ends) end = end + stride * (*extent - Polynomial::constant(1));
  }
  return range;
}

IndexDeduction::Range IndexDeduction::range_of(const Polynomial& value, int worker) const {
  Range range = range_of_sum(value);
  for (const Polynomial& fact : not_negative_[worker]) {
    if (unsettled(value - fact).terms.empty()) range.lows.push_back(value - fact);
    if (unsettled(value + fact).terms.empty()) range.highs.push_back(value + fact);
  }
  return range;
}

/// Fixed symbols are taken for sizes, which are at least 1. The others may well be 0.
bool IndexDeduction::is_positive(Polynomial value) const {
  std::erase_if(value.terms, [&](const auto& term) {
    return term.second > 0 &&
           !std::ranges::all_of(term.first, [&](int number) { return is_fixed(number); });
  });
  return value.is_positive();
}

bool IndexDeduction::differ_by_less(const Pair& values, const Polynomial& limit) const {
  if (values[0] == values[1] && unsettled(values[0]).terms.empty()) return true;
  const auto is_within_reach = [&](const Range& upper, const Range& lower) {
    return std::ranges::any_of(upper.highs, [&](const Polynomial& high) {
      return std::ranges::any_of(
          lower.lows, [&](const Polynomial& low) { return is_positive(limit - (high - low)); });
    });
  };
  const Range first = range_of(values[0], 0);
  const Range second = range_of(values[1], 1);
  return is_within_reach(first, second) && is_within_reach(second, first);
}

/// A symbol is settled if one step of it is more than all the others can make up for.
void IndexDeduction::take_digits(const Pair& equal) {
  const auto first = strides(equal[0]);
  const auto second = strides(equal[1]);
  if (!first || !second) return;
  for (const auto& [number, stride] : *first) {
    if (!second->contains(number) || second->at(number) != stride) continue;
    if (differ_by_less({without_symbol(equal[0], number), without_symbol(equal[1], number)},
                       is_descending(stride) ? Polynomial() - stride : stride)) {
      agreed_.insert(number);
    }
  }
}

const IndexSymbol* IndexDeduction::made_by(Opcode code, const Polynomial& value) const {
  if (value.terms.size() != 1 || value.terms.begin()->first.size() != 1) return nullptr;
  const int number = value.terms.begin()->first[0];
  const bool is_it = value == Polynomial::symbol(number) && symbols_[number].code == code;
  return is_it ? &symbols_[number] : nullptr;
}

bool IndexDeduction::agrees_on(Opcode code, const Polynomial& dividend,
                               const Polynomial& divisor) const {
  return std::ranges::any_of(agreed_, [&](int number) {
    return symbols_[number].code == code &&
           symbols_[number].operands == std::vector{dividend, divisor};
  });
}

void IndexDeduction::examine(int number) {
  const std::optional<Opcode> code = symbols_[number].code;
  const std::vector<Polynomial>& operands = symbols_[number].operands;
  const bool follows = code && std::ranges::all_of(operands, [&](const Polynomial& operand) {
                         return agrees(operand);
                       });
  if (follows || symbols_[number].extent == Polynomial::constant(1)) agreed_.insert(number);
  if (!is_agreed(number) || operands.size() != 2) return;
  if (code == Opcode::bit_xor && agrees(operands[0])) add_equal(operands[1], operands[1]);
  if (!agrees(operands[1])) return;
  bool settles = code == Opcode::bit_xor;
  if (code == Opcode::remainder) {
    // i / a / b is also written i / (a * b).
    const IndexSymbol* inner = made_by(Opcode::divide, operands[0]);
    settles = agrees_on(Opcode::divide, operands[0], operands[1]) ||
              (inner != nullptr && agrees(inner->operands[1]) &&
               agrees_on(Opcode::divide, inner->operands[0], inner->operands[1] * operands[1])) ||
              differ_by_less({operands[0], operands[0]}, operands[1]);
  } else if (const IndexSymbol* inner = made_by(Opcode::remainder, operands[0])) {
    // And i % (a * b) % b is written i % b.
    settles |= code == Opcode::divide && inner->operands[1].is_multiple_of(operands[1]) &&
               agrees_on(Opcode::remainder, inner->operands[0], operands[1]);
  }
  if (settles) add_equal(operands[0], operands[0]);
}

}  // namespace kiln::ir
