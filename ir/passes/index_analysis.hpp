// What can be told about integers and masks from how they are made: their range, what divides
// them, and how they change along a tile. Both back ends rely on it.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ir/builder.hpp"
#include "ir/passes/definitions.hpp"
#include "ir/specialization.hpp"

namespace kiln::ir {

struct Interval {
  WideInt low = 0, high = 0;

  [[nodiscard]] bool fits(DType dtype) const {
    return lowest(dtype) <= low && high <= highest(dtype);
  }
  friend bool operator==(Interval, Interval) = default;
};

/// How a value changes along one axis. A scalar is constant along both.
struct AxisFacts {
  /// In each aligned group of `length` elements, or throughout if that is 0, the value grows by
  /// `step` from one to the next.
  std::int64_t length = 0, step = 0;
  /// Divides the first element of each group. 0 means that the element is 0.
  std::int64_t divisor = 1;
  /// Whether each group is constant, and one more than the last.
  bool counts_groups = false;

  [[nodiscard]] bool is(std::int64_t whole_step) const { return length == 0 && step == whole_step; }
  /// The same facts for groups of `shorter`, which must divide `length`.
  [[nodiscard]] AxisFacts in_groups_of(std::int64_t shorter) const;
};

struct IndexFacts {
  Interval range;
  /// From row to row, and from column to column.
  AxisFacts down, across;
  /// Whether the steps may hold only modulo the type's size.
  bool may_wrap = false;
  /// Whether its own operation may give another number than unbounded integers would.
  bool may_overflow = false;
  /// The operations on tiles that lead to it.
  int depth = 0;

  /// Divides every element.
  [[nodiscard]] std::int64_t divisor() const { return down.in_groups_of(1).divisor; }
  [[nodiscard]] bool is_affine() const { return down.length == 0 && across.length == 0; }
};

/// A row and a column of a tile. One that is left out stands for all.
struct Position {
  std::optional<int> row, column;
};

/// The facts hold inside stages, where the kernel's `require`s have passed.
class IndexAnalysis {
 public:
  IndexAnalysis(const Kernel& kernel, const Specialization& specialization);

  [[nodiscard]] const Definitions& definitions() const { return definitions_; }
  /// Nothing is known about a value that a pass has added since.
  [[nodiscard]] IndexFacts operator[](Value value) const;
  /// The value that it equals, before any casts that change no number.
  [[nodiscard]] Value uncast(Value value) const;

  /// Works out part of a tile, which must have a step throughout each axis that `at` fixes.
  Value part_of(Value value, Position at, Builder& builder) const;
  /// A scalar bool that holds only if every element of `mask` is `wanted`, where ranges can show
  /// it.
  std::optional<Value> is_uniformly(Value mask, bool wanted, Builder& builder) const;
  /// The same for 0 <= index < extent.
  std::optional<Value> lies_within(Value index, Value extent, Builder& builder) const;

 private:
  using Parts = std::unordered_map<Value, Value>;

  void assume_layouts(const Specialization& specialization);
  void assume(Value condition, int depth);
  void assume_range(Value value, Interval range, int depth);
  void assume_divisor(Value value, std::int64_t divisor);
  void visit(const Block& block);
  void visit_loop(const Op& op);
  void record(Value value, IndexFacts facts);
  [[nodiscard]] IndexFacts unknown(Value value) const;
  [[nodiscard]] IndexFacts derive(const Op& op) const;
  /// The value as another plus a constant, exactly.
  [[nodiscard]] std::pair<Value, WideInt> split_offset(Value value) const;
  /// The least that `a - b` can be, where b is a loop's index and a is its end, give or take a
  /// constant.
  [[nodiscard]] std::optional<WideInt> least_remaining(Value a, Value b) const;

  Value part_of(Value value, Position at, Builder& builder, Parts& known) const;
  /// The corner at which a value with these steps is least, or greatest.
  [[nodiscard]] static Position corner(Shape shape, std::int64_t down, std::int64_t across,
                                       bool greatest);
  Value does_not_wrap(Value value, Builder& builder) const;
  std::optional<Value> is_uniformly(Value mask, bool wanted, Builder& builder, int depth) const;

  const Kernel& kernel_;
  Definitions definitions_;
  std::vector<std::optional<IndexFacts>> facts_;
  std::unordered_map<Value, Interval> assumed_ranges_;
  std::unordered_map<Value, std::int64_t> assumed_divisors_;
  /// What has divided each loop's scalar variables so far, and whether a visit has lowered one.
  std::unordered_map<Value, std::int64_t> carried_divisors_;
  bool is_unsettled_ = false;
  /// By the loop's index.
  std::unordered_map<Value, Value> loop_ends_;
};

}  // namespace kiln::ir
