// What can be told about a tile of indices from how it was made.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>

#include "ir/builder.hpp"
#include "ir/passes/definitions.hpp"

namespace kiln::ir {

/// A tile that equals its first element + row * per_row + column * per_column, in i32.
struct Slope {
  std::int64_t per_row = 0, per_column = 0;

  friend bool operator==(Slope, Slope) = default;
};

class IndexAnalysis {
 public:
  explicit IndexAnalysis(const Kernel& kernel);

  [[nodiscard]] std::optional<Scalar> constant(Value value) const {
    return definitions_.constant(value);
  }
  /// A scalar of any type has no slope along either axis.
  [[nodiscard]] std::optional<Slope> slope(Value value) const;
  /// The first element of a value that has a slope.
  Value first(Value value, Builder& builder) const;
  /// A power of two that divides that element.
  [[nodiscard]] std::int64_t alignment(Value value) const;

  /// For one column of indices: the length of the runs of rows in which it counts up by one, as
  /// `table[row_index(R) / 16] + row_index(R) % 16` does, or 0.
  [[nodiscard]] int counting_rows(Value value) const;

  /// A scalar bool that holds only if every place of `mask` does, where the ranges can show that.
  std::optional<Value> holds_throughout(Value mask, Builder& builder) const;
  /// The same for 0 <= index < extent, where `extent` is an i32.
  std::optional<Value> lies_within(Value index, Value extent, Builder& builder) const;

 private:
  struct Facts {
    Slope slope;
    std::int64_t alignment = 1;
    int depth = 0;
  };
  struct Range {
    Value low, high;
    /// Whether i32 holds them both, so that no place has wrapped.
    Value is_exact;
  };

  /// In each run of `rows` rows, or throughout if that is 0, a value grows by `step` a row.
  struct Runs {
    std::int64_t rows = 0, step = 0;
  };

  [[nodiscard]] std::optional<Runs> runs(Value value, int depth) const;
  [[nodiscard]] std::optional<Facts> facts(Value value) const;
  [[nodiscard]] std::optional<Facts> derive(const Op& op) const;
  Range range(Value value, Builder& builder) const;
  std::optional<Value> holds_throughout(Value mask, Builder& builder, int depth) const;

  const Kernel& kernel_;
  Definitions definitions_;
  std::unordered_map<Value, Facts> facts_;
};

}  // namespace kiln::ir
