// The rules are compared with DeepSpeed's in tests/python.
#include <algorithm>
#include <numeric>
#include <random>
#include <span>

#include "kiln/error.hpp"
#include "kiln/sparse.hpp"
#include "src/sparse/units.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::layout_test {
namespace {

using sparse::Layout;
using sparse::no_unit;

template <typename IsLive>
Layout layout_of(std::int64_t heads, std::int64_t rows, std::int64_t columns, std::int64_t block,
                 IsLive is_live) {
  std::vector<std::int64_t> live;
  for (std::int64_t i = 0; i < heads * rows * columns; ++i) {
    live.push_back(is_live(i / columns % rows, i % columns));
  }
  return {Tensor(live.data(), DType::i64, {heads, rows, columns}), block};
}

std::span<const std::int32_t> record_of(const sparse::Table& groups, int side, std::int64_t head,
                                        std::int64_t group) {
  const std::int64_t index = (side * groups.shape[1] + head) * groups.shape[2] + group;
  return std::span(groups.values).subspan(index * 12, 12);
}

/// The steps of eight entries that all the groups of a side take.
int steps_of(const Layout& layout, int side) {
  const sparse::Table groups = layout.for_attention().first;
  int steps = 0;
  for (int i = 0; i < groups.shape[2]; ++i) steps += (record_of(groups, side, 0, i)[10] + 7) / 8;
  return steps;
}

/// Reads the tables as a kernel does.
void check_side(const Layout& layout, int side, std::int64_t head) {
  const auto [groups, units] = layout.for_attention();
  const std::int64_t each = layout.block() / 16;
  const std::int64_t owners = (side == 0 ? layout.rows() : layout.columns()) * each;
  const std::int64_t others = (side == 0 ? layout.columns() : layout.rows()) * each;
  std::vector<int> owned(owners), seen(owners * others), expected, lengths;
  for (std::int64_t group = 0; group < groups.shape[2]; ++group) {
    const auto record = record_of(groups, side, std::min(head, groups.shape[1] - 1), group);
    const auto own = record.first(8 - std::ranges::count(record.first(8), no_unit));
    const int start = record[8], full = record[9], count = record[10];
    REQUIRE((std::ranges::is_sorted(record.first(8)) && start % 8 == 0));
    REQUIRE(start + (count + 7) / 8 * 8 <= std::ssize(units.values));
    const auto list = std::span(units.values).subspan(start, (count + 7) / 8 * 8);
    REQUIRE(std::ranges::is_sorted(list.first(full)));
    REQUIRE(std::ranges::is_sorted(list.subspan(full)));
    REQUIRE(std::ranges::count(list, no_unit << 8) == std::ssize(list) - count);
    const int last = count > 0 ? std::ranges::max(list.first(count)) >> 8 : -1;
    REQUIRE(record[11] == 16 * (last + 1));
    for (int i = 0; i < count; ++i) {
      const int bits = list[i] & 255;
      REQUIRE((bits != 0 && (bits == (1 << own.size()) - 1) == (i < full)));
      for (std::size_t j = 0; j < own.size(); ++j) {
        seen.at(own[j] * others + (list[i] >> 8)) += bits >> j & 1;
      }
    }
    for (const int unit : own) ++owned.at(unit);
    lengths.push_back(count);
  }
  for (std::int64_t i = 0; i < owners * others; ++i) {
    const std::int64_t own = i / others / each, other = i % others / each;
    expected.push_back(layout.is_live(head, side == 0 ? own : other, side == 0 ? other : own));
  }
  CHECK(std::ranges::count(owned, 1) == owners);
  CHECK((seen == expected));
  CHECK(std::ranges::is_sorted(lengths, std::greater{}));
}

TEST_CASE("attention's tables hold each live pair of units once on each side") {
  const int block = GENERATE(16, 32, 64, 128);
  const unsigned percent = GENERATE(0, 5, 60, 100);
  std::mt19937 random(percent);
  const Layout layout = layout_of(2, 11, block == 16 ? 130 : 7, block,
                                  [&](auto, auto) { return random() % 100 < percent; });
  const auto [groups, units] = layout.for_attention();
  CHECK(groups.shape[1] == (percent % 100 == 0 ? 1 : 2));
  CHECK(units.tensor().size() >= 8);
  for (int i = 0; i < 4; ++i) check_side(layout, i / 2, i % 2);
}

TEST_CASE("units that see alike share a group") {
  SECTION("global columns") {
    const Layout layout = layout_of(1, 512, 512, 16, [](auto row, auto column) {
      return row / 32 == column / 32 || column % 128 == 127;
    });
    CHECK(steps_of(layout, 0) == 64 * 5);
    CHECK(steps_of(layout, 1) == 64 * 4 + 64);
  }
  SECTION("strides") {
    const Layout layout =
        layout_of(1, 64, 64, 16, [](auto row, auto column) { return row % 8 == column % 8; });
    CHECK(steps_of(layout, 0) == 8);
  }
}

TEST_CASE("stored blocks are numbered by head, row and column") {
  std::vector<float> live{0, 1, 1, 1, 0, 1, 0, 0, 0, 0, 1, 0};
  const Layout layout(Tensor(live.data(), DType::f32, {2, 2, 3}), 32);
  const auto [starts, blocks] = layout.for_stored_blocks();
  CHECK(starts.values == std::vector{0, 2, 4, 4, 4, 5});
  CHECK(blocks.values == std::vector{0, 0, 0, 1, 1, 0, 0, 2, 2, 0, 1, 0, 3, 0, 1, 2, 4, 1, 1, 1});
  const auto [tops, columns] = layout.for_stored_blocks(true);
  CHECK(tops.values == std::vector{0, 1, 2, 4, 4, 4, 5, 5});
  CHECK(columns.values == std::vector{2, 0, 0, 1, 0, 0, 1, 0, 1, 0, 2, 0, 3, 0, 2, 1, 4, 1, 1, 1});
}

TEST_CASE("a layout that does not fit is refused with both sizes") {
  const Layout layout = layout_of(2, 4, 3, 16, [](auto, auto) { return true; });
  const auto refusal = [&](int heads, int q_len, int k_len) {
    return message_of<ArgumentError>([&] { layout.require_fits(heads, q_len, k_len); });
  };
  CHECK_NOTHROW(layout.require_fits(2, 64, 33));
  CHECK(refusal(2, 32, 48) == "the layout is for 64 queries, in 4 blocks of 16, but there are 32");
  CHECK(refusal(2, 64, 49) == "the layout is for 48 keys, in 3 blocks of 16, but there are 49");
  CHECK(refusal(4, 64, 48) == "the layout is for 2 heads, but 'k' has 4");
}

TEST_CASE("what is no layout is refused") {
  std::vector<std::int32_t> live{1, 0, 256, 1};
  const auto refusal = [&](const std::vector<std::int64_t>& shape, int block, Device device = {}) {
    return message_of<ArgumentError>(
        [&] { return Layout(Tensor(live.data(), DType::i32, shape, device), block); });
  };
  CHECK_THAT(refusal({2, 2}, 16),
             contains("only 0 and 1, but does not at head 0, row 1, column 0"));
  CHECK_THAT(refusal({1, 2}, 24), contains("must be 16, 32, 64 or 128, not 24"));
  CHECK_THAT(refusal({2}, 16), contains("and not empty, but is [2]"));
  CHECK_THAT(refusal({0, 2}, 16), contains("and not empty, but is [0, 2]"));
  CHECK_THAT(refusal({1, 1 << 19}, 128), contains("fewer than 2^26 tokens"));
  CHECK_THAT(refusal({1, 2}, 16, Device::cuda()), contains("in the CPU's memory"));
}

TEST_CASE("with no sampler, the head decides a rule's random blocks") {
  const sparse::Variable rule{.random_blocks = 5, .windows = {1}, .globals = {.starts = {}}};
  const std::vector<std::uint8_t> live = sparse::live_blocks(rule, 8);
  for (std::ptrdiff_t row = 0; row < 8; ++row) {
    const int count = std::reduce(live.begin() + row * 8, live.begin() + row * 8 + 8, 0);
    CHECK((count == 5 || count == 6));
  }
  CHECK(live == sparse::live_blocks(rule, 8));
  CHECK(live != sparse::live_blocks(rule, 8, 1));

  const auto beyond = [](std::int64_t range, std::int64_t) { return std::vector{range}; };
  CHECK(message_of<ArgumentError>([&] { sparse::live_blocks(rule, 8, 0, beyond); }) ==
        "the sampler gave 8, which is not from 0 to 7");
}

}  // namespace
}  // namespace kiln::test::layout_test
