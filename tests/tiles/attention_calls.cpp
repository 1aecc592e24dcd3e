#include "tests/tiles/attention_calls.hpp"

#include <fmt/format.h>

#include <array>

#include "kiln/sparse.hpp"
#include "tests/tiles/attention.hpp"

namespace kiln::test {
namespace {

using Kind = Backend::Kind;
using namespace option;

class CallMaker {
 public:
  CallMaker(const AttentionOptions& options, const Row& row, Kind kind)
      : options_(options), row_(row) {
    std::tie(n_.dim, n_.v_dim) = numbers(dims);
    std::tie(n_.heads, n_.kv_heads) = numbers(heads);
    std::tie(n_.q_len, n_.k_len) = numbers(lengths);
    if (row[decode] != 0) n_.q_len = 1 + n_.q_len % 8;
    const int divisor = kind == Kind::interpreter ? 24 : 4;
    for (std::int64_t* length : {&n_.q_len, &n_.k_len}) {
      const bool keeps = kind == Kind::gpu || (kind == Kind::cpu && row[decode] != 0);
      if (!keeps) *length = *length / divisor + *length % divisor;
    }
    n_.batch = has(batching, "packed") ? 1 : 2;
    call_ = attention_call(dtype_, n_);
  }

  Call make() {
    if (has(batching, "packed")) pack();
    if (has(batching, "pages")) cut_into_pages();
    if (has(batching, "k_lengths")) cut_short();
    if (has(batching, "blocks")) choose_blocks();
    if (row_[dropout] != 0) {
      call_.scalars["dropout"] = 0.3;
      call_.inputs["seed"] = {DType::i64, {1}, {-123456789012345.0}};
    }
    add_scores();
    if (row_[lse] != 0) ask_for_lse(call_);
    for (const char* name : {"q", "k", "v"}) call_.inputs.at(name).layout = Layout(row_[layout]);
    for (auto& [name, output] : call_.outputs) output.layout = Layout(row_[layout]);
    return std::move(call_);
  }

 private:
  [[nodiscard]] const std::string& text(AttentionOption option) const {
    return options_[option][row_[option]];
  }
  [[nodiscard]] bool has(AttentionOption option, const char* word) const {
    return text(option).find(word) != std::string::npos;
  }
  [[nodiscard]] std::int64_t number_after(AttentionOption option, const std::string& word) const {
    return std::stol(text(option).substr(text(option).find(word) + word.size()));
  }
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> numbers(AttentionOption option) const {
    return {std::stol(text(option).substr(option == lengths ? 0 : 1)), number_after(option, "/")};
  }
  [[nodiscard]] Sizes broadcast_shape(AttentionOption option) const {
    Sizes shape{n_.batch, n_.heads, n_.q_len, n_.k_len};
    for (int i = 0; i < 4; ++i) shape[i] = text(option)[5 + i] == '1' ? 1 : shape[i];
    return shape;
  }

  void add_integers(const char* name, const Sizes& values) {
    call_.inputs[name] = {DType::i32, {std::ssize(values)}, {values.begin(), values.end()}};
  }

  /// Among the sequences, one has no queries and one no keys.
  void pack() {
    const std::int64_t q = n_.q_len;
    const std::int64_t k = n_.k_len;
    add_integers("q_offsets", {0, q / 3, q / 3, q / 2, q});
    add_integers("k_offsets", {0, k / 2, k / 2 + 1, k / 2 + 1, k});
    if (has(batching, "max_q_len")) call_.scalars["max_q_len"] = q - q / 2;
    sequences_ = 4;
  }

  /// The sequences take turns at the pages, from the last one backwards.
  void cut_into_pages() {
    const std::int64_t size = number_after(batching, "pages:");
    const std::int64_t count = (n_.k_len + size - 1) / size;
    call_.inputs["k"] = Array::normal(dtype_, {2 * count, n_.kv_heads, size, n_.dim}, 4);
    call_.inputs["v"] = Array::normal(dtype_, {2 * count, n_.kv_heads, size, n_.v_dim}, 5);
    Array& pages = call_.inputs["pages"] = {DType::i32, {2, count}};
    for (std::int64_t i = 0; i < 2 * count; ++i) {
      pages.values.push_back(static_cast<double>(2 * count - 1 - 2 * (i % count) - (i >= count)));
    }
  }

  /// What lies beyond a length is NaN, as in a cache that nothing has written.
  void cut_short() {
    const Sizes k_lengths{n_.k_len * 2 / 3, n_.k_len};
    add_integers("k_lengths", k_lengths);
    for (Array* cache : {&call_.inputs.at("k"), &call_.inputs.at("v")}) {
      const std::int64_t size = cache->shape[2];
      const std::int64_t width = cache->shape[3];
      const std::int64_t count = cache->shape[0] / 2;
      for (std::int64_t b = 0; b < 2; ++b) {
        for (std::int64_t j = k_lengths[b]; j < count * size; ++j) {
          const auto page = has(batching, "pages")
                                ? std::lround(call_.inputs["pages"].values[b * count + j / size])
                                : b;
          for (std::int64_t head = 0; head < n_.kv_heads; ++head) {
            const std::int64_t first = ((page * n_.kv_heads + head) * size + j % size) * width;
            std::fill_n(&cache->values[first], width, NAN);
          }
        }
      }
    }
  }

  /// Half of the blocks at random, so that some rows and columns have none, and a dense corner.
  void choose_blocks() {
    const std::int64_t size = call_.block = number_after(batching, "blocks:");
    const Sizes shape{has(batching, "heads") ? n_.kv_heads : 1, (n_.q_len + size - 1) / size,
                      (n_.k_len + size - 1) / size};
    call_.blocks = Array::integers(DType::f64, shape, 0, 1, 9);
    for (std::int64_t row = 0; row < std::min(shape[1], 128 / size); ++row) {
      std::fill_n(&call_.blocks.values[row * shape[2]], std::min(shape[2], 256 / size), 1);
    }
    const auto [groups, units] =
        sparse::Layout({call_.blocks.values.data(), DType::f64, shape}, size).for_attention();
    for (const auto& [name, table] : {std::pair("block_groups", groups), {"block_units", units}}) {
      call_.inputs[name] = {DType::i32, table.shape, {table.values.begin(), table.values.end()}};
    }
  }

  void add_scores() {
    call_.scalars["causal"] = has(causal, "causal");
    call_.scalars["top_left"] = has(causal, "top_left");
    if (has(window, "left")) call_.scalars["window_left"] = number_after(window, "left:");
    if (has(window, "right")) call_.scalars["window_right"] = number_after(window, "right:");
    if (row_[softcap] != 0) call_.scalars["softcap"] = 3.0;
    if (row_[scale] != 0) call_.scalars["scale"] = 0.09375;
    if (row_[bias] != 0) {
      const DType type = row_[bias_dtype] != 0 ? DType::f32 : dtype_;
      call_.inputs["bias"] = Array::normal(type, broadcast_shape(bias), 6).in(Layout::misaligned);
    }
    if (row_[mask] != 0) {
      call_.inputs["mask"] = Array::integers(DType::boolean, broadcast_shape(mask), 0, 1, 7);
    }
    if (row_[slopes] != 0) {
      const Sizes shape{has(slopes, "batch") ? sequences_ : 1, n_.heads};
      call_.inputs["slopes"] = Array::integers(DType::f32, shape, 1, 50, 8);
      for (double& slope : call_.inputs["slopes"].values) slope /= 1024;
    }
  }

  const AttentionOptions& options_;
  const Row& row_;
  DType dtype_ = std::array{DType::f16, DType::bf16, DType::f32}[row_[dtype]];
  AttentionSizes n_;
  std::int64_t sequences_ = 2;
  Call call_;
};

}  // namespace

bool are_compatible(const AttentionOptions& options, Choice a, Choice b) {
  const auto refuses_tables = [&](Choice choice) {
    return choice.factor == batching && options[batching][choice.value].starts_with("pa");
  };
  const auto is_table = [](Choice choice) {
    return (choice.factor == bias || choice.factor == mask) && choice.value != 0;
  };
  return !(refuses_tables(a) && is_table(b)) && !(refuses_tables(b) && is_table(a));
}

std::vector<Row> rows_covering(const AttentionOptions& options) {
  std::vector<Factor> factors;
  for (const auto& values : options) {
    factors.push_back(
        {static_cast<int>(values.size()), factors.size() == lengths || factors.size() == heads});
  }
  return cover_pairs(factors, [&](Choice a, Choice b) { return are_compatible(options, a, b); });
}

std::string name_of(const AttentionOptions& options, const Row& row) {
  std::vector<std::string> words;
  for (std::size_t i = 0; i < row.size(); ++i) {
    if (!options[i][row[i]].empty()) words.push_back(options[i][row[i]]);
  }
  return fmt::format("{}", fmt::join(words, " "));
}

Call call_of(const AttentionOptions& options, const Row& row, Backend::Kind kind) {
  return CallMaker(options, row, kind).make();
}

}  // namespace kiln::test
