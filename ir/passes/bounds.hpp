// What follows from an index lying within its tensor, however the index and the question are
// spelled.
#pragma once

#include <optional>
#include <vector>

#include "ir/passes/index_analysis.hpp"
#include "ir/polynomial.hpp"

namespace kiln::ir {

/// 0 <= index < extent, in unbounded integers.
struct Bound {
  Polynomial index, extent;

  friend bool operator==(const Bound&, const Bound&) = default;
};

class Bounds {
 public:
  /// With `ignores_orientation`, a row of indices and a column of the same indices count as equal.
  Bounds(const Kernel& kernel, const Specialization& specialization, const IndexAnalysis& analysis,
         bool ignores_orientation = false);

  /// An integer as a polynomial that equals it exactly. Symbols that are not negative are values.
  [[nodiscard]] Polynomial form_of(Value value) const;
  /// What holds wherever a load or a store touches memory. An axis that may repeat has no end.
  [[nodiscard]] std::optional<Bound> of(const Op& access, std::size_t axis) const;

  /// Whether the bound shows that `low + gap <= high`.
  [[nodiscard]] bool orders(const Bound& bound, Value low, Value high, int gap = 0) const;
  [[nodiscard]] bool is_nonnegative(const Bound& bound, Value value) const;
  /// Whether it shows that a comparison holds.
  [[nodiscard]] bool implies(const Bound& bound, Value condition) const;

 private:
  Polynomial form_of(Value value, int& budget) const;

  const Kernel& kernel_;
  const IndexAnalysis& analysis_;
  bool ignores_orientation_;
  /// For each parameter and axis.
  std::vector<std::vector<std::optional<Polynomial>>> extents_;
};

}  // namespace kiln::ir
