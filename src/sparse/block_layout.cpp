#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>
#include <limits>

#include "kiln/error.hpp"
#include "kiln/sparse.hpp"
#include "src/sparse/units.hpp"

namespace kiln::sparse {
namespace {

std::uint64_t bits_of_one(DType dtype) {
  switch (dtype) {
    case DType::f8e4m3: return 0x38;
    case DType::f8e5m2: return 0x3c;
    case DType::f16: return 0x3c00;
    case DType::bf16: return 0x3f80;
    case DType::f32: return 0x3f80'0000;
    case DType::f64: return 0x3ff0'0000'0000'0000;
    default: return 1;
  }
}

/// A float's -0 is a 0 too.
bool is_zero(std::uint64_t bits, DType dtype) {
  const bool is_float = bits_of_one(dtype) != 1;
  return bits == 0 || (is_float && bits == std::uint64_t{1} << (8 * size_of(dtype) - 1));
}

void require_length(std::int64_t blocks, std::int64_t block, std::int64_t length,
                    std::string_view what) {
  if (length <= blocks * block && length > (blocks - 1) * block) return;
  throw ArgumentError(fmt::format("the layout is for {} {}, in {} blocks of {}, but there are {}",
                                  blocks * block, what, blocks, block, length));
}

}  // namespace

Layout::Layout(const Tensor& live, std::int64_t block) : block_(block) {
  if (block != 16 && block != 32 && block != 64 && block != 128) {
    throw ArgumentError(fmt::format("a layout's block must be 16, 32, 64 or 128, not {}", block));
  }
  if ((live.rank() != 2 && live.rank() != 3) || live.size() == 0) {
    throw ArgumentError(fmt::format(
        "a layout must be [rows, columns] or [heads, rows, columns] and not empty, but is [{}]",
        fmt::join(live.shape(), ", ")));
  }
  if (live.device() != Device::cpu() || live.data() == nullptr) {
    throw ArgumentError("a layout must be in the CPU's memory");
  }
  const auto shape = live.shape().last(2), strides = live.strides().last(2);
  heads_ = live.rank() == 3 ? live.shape()[0] : 1;
  rows_ = shape[0];
  columns_ = shape[1];
  if (std::max(rows_, columns_) >= no_unit * unit_tokens / block) {
    throw ArgumentError(fmt::format("a layout must cover fewer than 2^26 tokens, but has {} blocks",
                                    std::max(rows_, columns_)));
  }

  const auto bytes = static_cast<std::int64_t>(size_of(live.dtype()));
  const std::uint64_t one = bits_of_one(live.dtype());
  live_.reserve(live.size());
  for (std::int64_t head = 0; head < heads_; ++head) {
    for (std::int64_t row = 0; row < rows_; ++row) {
      for (std::int64_t column = 0; column < columns_; ++column) {
        const std::int64_t at = head * live.strides()[0] + row * strides[0] + column * strides[1];
        std::uint64_t bits = 0;
        std::memcpy(&bits, static_cast<const char*>(live.data()) + at * bytes, bytes);
        if (bits != one && !is_zero(bits, live.dtype())) {
          throw ArgumentError(fmt::format(
              "a layout must hold only 0 and 1, but does not at head {}, row {}, column {}", head,
              row, column));
        }
        live_.push_back(bits == one);
      }
    }
  }
}

void Layout::require_fits(std::int64_t kv_heads, std::int64_t q_len, std::int64_t k_len) const {
  if (heads_ != 1 && heads_ != kv_heads) {
    throw ArgumentError(
        fmt::format("the layout is for {} heads, but 'k' has {}", heads_, kv_heads));
  }
  require_length(rows_, block_, q_len, "queries");
  require_length(columns_, block_, k_len, "keys");
}

// Blocks are stored by head, row and column. A line is a row, or if transposed a column. `blocks`
// lists them line by line as (place in storage, head, line, place along the line), and `starts`
// says where in it each line begins and the last of each head ends.
std::pair<Table, Table> Layout::for_stored_blocks(bool transposed) const {
  const std::int64_t lines = transposed ? columns_ : rows_;
  Table starts{{heads_, lines + 1}, {}}, blocks{{0, 4}, {}};
  std::int32_t stored = 0;
  for (std::int32_t head = 0; head < heads_; ++head) {
    std::vector<std::vector<std::int32_t>> records(lines);
    for (std::int32_t row = 0; row < rows_; ++row) {
      for (std::int32_t column = 0; column < columns_; ++column) {
        if (!is_live(head, row, column)) continue;
        if (stored == std::numeric_limits<std::int32_t>::max()) {
          throw ArgumentError("a layout must have fewer than 2^31 live blocks");
        }
        const std::int32_t line = transposed ? column : row, along = transposed ? row : column;
        records[line].insert(records[line].end(), {stored++, head, line, along});
      }
    }
    for (const std::vector<std::int32_t>& line : records) {
      starts.values.push_back(static_cast<std::int32_t>(blocks.values.size() / 4));
      blocks.values.insert(blocks.values.end(), line.begin(), line.end());
    }
    starts.values.push_back(stored);
  }
  blocks.shape[0] = stored;
  return {std::move(starts), std::move(blocks)};
}

}  // namespace kiln::sparse
