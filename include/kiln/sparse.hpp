// Layouts for block-sparse attention. A layout is data, so a new one compiles nothing.
//
//   std::vector<std::uint8_t> live = kiln::sparse::live_blocks(kiln::sparse::Fixed{}, 128);
//   const kiln::sparse::Layout layout({live.data(), kiln::DType::u8, {128, 128}}, 16);
//   layout.require_fits(kv_heads, 2048, 2048);
//   const auto [groups, units] = layout.for_attention();
//   attention({q, k, v, o, {"block_groups", groups.tensor()}, {"block_units", units.tensor()}});
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "kiln/detail/export.hpp"
#include "kiln/tensor.hpp"

namespace kiln::sparse {

/// A kernel's argument, in the host's memory. For a GPU, copy `values` there once. What they mean
/// may change between versions of Kiln, so store the layout and not its tables.
struct Table {
  std::vector<std::int64_t> shape;
  std::vector<std::int32_t> values;

  [[nodiscard]] Tensor tensor() const {
    return Tensor(const_cast<std::int32_t*>(values.data()), DType::i32, shape).read_only();
  }
};

/// Which blocks of keys each block of queries sees.
class KILN_EXPORT Layout {
 public:
  /// Copies `live`, which is [rows, columns] or [heads, rows, columns] on the CPU and holds 0 and 1
  /// in any dtype. `block` is 16, 32, 64 or 128 tokens. Anything else is an ArgumentError.
  Layout(const Tensor& live, std::int64_t block);

  [[nodiscard]] std::int64_t block() const { return block_; }
  [[nodiscard]] std::int64_t heads() const { return heads_; }
  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] std::int64_t columns() const { return columns_; }
  [[nodiscard]] bool is_live(std::int64_t head, std::int64_t row, std::int64_t column) const {
    return live_[(head * rows_ + row) * columns_ + column];
  }

  /// Throws ArgumentError unless the layout has one head or those of `k`, and each length ends in
  /// the last block. The kernels cannot check this.
  void require_fits(std::int64_t kv_heads, std::int64_t q_len, std::int64_t k_len) const;

  /// `block_groups` and `block_units`, for `attention` and `attention_backward`.
  [[nodiscard]] std::pair<Table, Table> for_attention() const;

  /// `starts` and `blocks`, for the kernels that take a matrix as its live blocks.
  [[nodiscard]] std::pair<Table, Table> for_stored_blocks(bool transposed = false) const;

 private:
  std::int64_t block_, heads_ = 1, rows_ = 0, columns_ = 0;
  std::vector<bool> live_;
};

// DeepSpeed's six rules for a square layout. All sizes count blocks. `unidirectional` acts on whole
// blocks, so attention still needs `causal`.

struct Dense {};

/// Windows on the diagonal, each with `global_blocks` columns that other windows see too. Heads
/// take turns at `global_patterns` places for those columns.
struct Fixed {
  std::int64_t local_blocks = 4, global_blocks = 1, global_patterns = 1;
  bool unidirectional = false, global_rows = false;
};

/// Single blocks, or with `ends` the ranges [start, end). A negative one counts from the end.
struct Globals {
  std::vector<std::int64_t> starts{0};
  std::optional<std::vector<std::int64_t>> ends;
};

/// Windows on the diagonal, of which the last repeats, with global columns and random blocks.
struct Variable {
  std::int64_t random_blocks = 0;
  std::vector<std::int64_t> windows{4};
  Globals globals;
  bool unidirectional = false, global_rows = false;
};

/// A sliding window, random blocks, and the first rows and columns.
struct BigBird {
  std::int64_t random_blocks = 1, window_blocks = 3, global_blocks = 1;
  bool unidirectional = false;
};

/// A sliding window, with global rows and columns.
struct Longformer {
  std::int64_t window_blocks = 3;
  Globals globals;
  bool unidirectional = false;
};

struct SlidingWindow {
  std::int64_t window_blocks = 3;
  bool unidirectional = true;
};

using Rule = std::variant<Dense, Fixed, Variable, BigBird, Longformer, SlidingWindow>;

/// Gives `count` different numbers from 0 to `range - 1`. It is called once for each row, in order.
using Sampler = std::function<std::vector<std::int64_t>(std::int64_t range, std::int64_t count)>;

/// One head's 0 and 1, as [size, size]. With no `sampler`, the head decides the random blocks.
/// Throws ArgumentError for a rule that makes no sense; a size of 0 only checks that.
KILN_EXPORT std::vector<std::uint8_t> live_blocks(const Rule& rule, std::int64_t size,
                                                  std::int64_t head = 0,
                                                  const Sampler& sampler = {});

}  // namespace kiln::sparse
