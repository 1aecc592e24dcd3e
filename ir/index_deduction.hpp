// Supposes that two workers reach one element, and deduces what else they must agree on: the digits
// of a mixed-radix sum, a number from its quotient and remainder, and any function of equal values.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "ir/opcode.hpp"
#include "ir/polynomial.hpp"

namespace kiln::ir {

/// A value that is no sum or product.
struct IndexSymbol {
  /// What computes it from `operands`. `constant` marks one that is fixed for the whole stage.
  std::optional<Opcode> code;
  std::vector<Polynomial> operands;
  /// If known, it lies from 0 up to this.
  std::optional<Polynomial> extent;
  bool is_distinct = false;
  bool is_tile_axis = false;
  /// The same for all elements of a tile.
  bool is_scalar = false;
};

class IndexDeduction {
 public:
  explicit IndexDeduction(const std::vector<IndexSymbol>& symbols) : symbols_(symbols) {}

  /// The first worker's value of `first` is the second worker's value of `second`.
  void add_equal(const Polynomial& first, const Polynomial& second);
  /// The conditions that hold for each of the workers.
  void add_conditions(std::span<const Polynomial> first, std::span<const Polynomial> second);
  /// The workers are elements of one tile.
  void share_scalars();
  /// Adds the symbols of `value`, and those that they are computed from.
  void note(const Polynomial& value);
  [[nodiscard]] const std::set<int>& involved() const { return involved_; }

  void run();
  [[nodiscard]] bool agrees(const Polynomial& value) const;
  /// Whether the workers cannot reach one element after all.
  [[nodiscard]] bool is_contradictory() const;

 private:
  /// A value of the first worker and one of the second.
  using Pair = std::array<Polynomial, 2>;
  /// Inclusive bounds, in terms that the workers agree on.
  struct Range {
    std::vector<Polynomial> lows, highs;
  };

  [[nodiscard]] std::vector<const IndexSymbol*> comparisons_in(
      std::span<const Polynomial> conditions) const;
  [[nodiscard]] bool is_fixed(int number) const {
    return symbols_[number].code == Opcode::constant;
  }
  [[nodiscard]] bool is_agreed(int number) const {
    return is_fixed(number) || agreed_.contains(number);
  }
  [[nodiscard]] Polynomial unsettled(Polynomial value) const;
  [[nodiscard]] std::optional<std::map<int, Polynomial>> strides(const Polynomial& value) const;
  [[nodiscard]] Range range_of_sum(const Polynomial& value) const;
  [[nodiscard]] Range range_of(const Polynomial& value, int worker) const;
  [[nodiscard]] bool is_positive(Polynomial value) const;
  [[nodiscard]] bool differ_by_less(const Pair& values, const Polynomial& limit) const;
  /// The symbol that the value is, if that has this code.
  [[nodiscard]] const IndexSymbol* made_by(Opcode code, const Polynomial& value) const;
  [[nodiscard]] bool agrees_on(Opcode code, const Polynomial& dividend,
                               const Polynomial& divisor) const;
  void take_digits(const Pair& equal);
  void examine(int number);

  const std::vector<IndexSymbol>& symbols_;
  std::set<int> involved_, agreed_;
  std::vector<Pair> equal_;
  /// For each worker, values that its conditions keep from being negative.
  std::array<std::vector<Polynomial>, 2> not_negative_;
};

}  // namespace kiln::ir
