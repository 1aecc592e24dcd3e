#include "src/signature/overlap.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <random>
#include <set>

#include "src/signature/conflict.hpp"
#include "tests/signature/fixture.hpp"

namespace kiln::test::overlap_test {
namespace {

class RandomViews {
 public:
  Tensor next() {
    const DType dtype = std::array{DType::u8, DType::f16, DType::f32}[between(0, 2)];
    std::vector<std::int64_t> shape(between(0, 3));
    std::vector<std::int64_t> strides(shape.size());
    for (std::int64_t& size : shape) size = between(1, 4);
    for (std::int64_t& stride : strides) stride = between(-9, 9);
    std::byte* data = &memory_[memory_.size() / 2 + between(0, 32)];
    return Tensor(data, dtype, shape).with_strides(strides);
  }

 private:
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  std::mt19937 random_{1};
  std::vector<std::byte> memory_{1024};
};

std::set<const std::byte*> bytes_of(const Tensor& view) {
  const auto size = static_cast<std::int64_t>(size_of(view.dtype()));
  std::set<const std::byte*> bytes;
  for (std::int64_t element = 0; element < view.size(); ++element) {
    const auto* address = static_cast<const std::byte*>(view.data());
    std::int64_t rest = element;
    for (std::size_t axis = 0; axis < view.rank(); rest /= view.shape()[axis++]) {
      address += rest % view.shape()[axis] * view.strides()[axis] * size;
    }
    for (std::int64_t byte = 0; byte < size; ++byte) bytes.insert(address + byte);
  }
  return bytes;
}

std::string text_of(const Tensor& view) {
  return fmt::format("{}[{}] by [{}] at {}", name_of(view.dtype()), fmt::join(view.shape(), ","),
                     fmt::join(view.strides(), ","), view.data());
}

TEST_CASE("a view overlaps itself exactly when two of its elements share a byte") {
  RandomViews views;
  int overlapping = 0;
  for (int i = 0; i < 10'000; ++i) {
    const Tensor view = views.next();
    const bool expected = bytes_of(view).size() < view.size() * size_of(view.dtype());
    INFO(text_of(view));
    REQUIRE(signature::overlaps_itself(view) == expected);
    overlapping += expected ? 1 : 0;
  }
  CHECK(overlapping > 500);
}

TEST_CASE("two views overlap exactly when they share a byte") {
  RandomViews views;
  int interleaved = 0;
  for (int i = 0; i < 10'000; ++i) {
    const Tensor a = views.next();
    const Tensor b = views.next();
    const auto in_a = bytes_of(a);
    const auto in_b = bytes_of(b);
    const bool expected =
        std::ranges::any_of(in_a, [&](auto* byte) { return in_b.contains(byte); });
    INFO(text_of(a) << " and " << text_of(b));
    REQUIRE(overlap(signature::footprint_of(a), signature::footprint_of(b)) == expected);
    if (!expected && *in_a.begin() < *in_b.rbegin() && *in_b.begin() < *in_a.rbegin())
      ++interleaved;
  }
  CHECK(interleaved > 500);
}

TEST_CASE("large views that interleave are told apart") {
  constexpr std::int64_t n = 1 << 20;
  const auto view = [](std::int64_t offset, std::int64_t columns, std::int64_t step) {
    return Tensor(std::bit_cast<void*>(4 * (n + offset)), DType::f32, {n, columns})
        .with_strides({2 * n, step});
  };
  const auto meet = [](const Tensor& a, const Tensor& b) {
    return overlap(signature::footprint_of(a), signature::footprint_of(b));
  };
  CHECK_FALSE(meet(view(0, n, 1), view(n, n, 1)));
  CHECK(meet(view(0, n, 1), view(n - 1, n, 1)));
  CHECK_FALSE(meet(view(0, n, 2), view(1, n, 2)));
  CHECK_FALSE(signature::overlaps_itself(view(0, n, 2)));
}

/// Many views of one array: a box of it, taken in steps, with an axis perhaps reversed.
Tensor random_slice(std::mt19937& random) {
  const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(random() % end); };
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  std::int64_t first = 1000;
  for (const auto& [size, stride] : {std::pair{4, 420}, {20, 21}, {21, 1}}) {
    shape.push_back(1 + below(3));
    strides.push_back(stride * std::array{1, 1, 2, 3, -1}[below(5)]);
    first += below(size) * stride;
  }
  return Tensor(std::bit_cast<void*>(2 * first + below(8) / 7), DType::f16, shape)
      .with_strides(strides);
}

TEST_CASE("among many views, a conflict is found exactly when a written byte is shared") {
  std::mt19937 random(1);
  signature::ConflictSearch search;
  int conflicts = 0;
  for (int trial = 0; trial < 400; ++trial) {
    std::deque<Tensor> views;
    std::vector<signature::Footprint> all;
    std::map<const std::byte*, bool> is_written;
    // Only the last view may conflict with the others.
    bool expected = false;
    while (all.size() < 40) {
      const Tensor& view = views.emplace_back(random_slice(random));
      const bool writes = random() % 2 == 0;
      const auto bytes = bytes_of(view);
      expected = std::ranges::any_of(bytes, [&](const std::byte* byte) {
        return is_written.contains(byte) && (writes || is_written[byte]);
      });
      if (expected && all.size() < 39) continue;
      for (const std::byte* byte : bytes) is_written[byte] = writes;
      all.push_back(signature::footprint_of(view));
      all.back().is_written = writes;
    }
    const auto found = search.find(all);
    REQUIRE(found.has_value() == expected);
    if (!found) continue;
    REQUIRE((found->first->tensor == &views.back() || found->second->tensor == &views.back()));
    ++conflicts;
  }
  CHECK(conflicts > 50);
  CHECK(conflicts < 350);
}

TEST_CASE("slices of one array need few comparisons, however they interleave") {
  constexpr std::int64_t n = 4096;
  using Sizes = std::vector<std::int64_t>;
  const auto view = [](std::int64_t first, const Sizes& shape, const Sizes& strides) {
    return Tensor(std::bit_cast<void*>(4 * (12345 + first)), DType::f32, shape)
        .with_strides(strides);
  };
  const std::map<std::string, std::function<Tensor(std::int64_t)>> families{
      {"columns", [&](auto i) { return view(i, {9}, {n}); }},
      {"reversed columns", [&](auto i) { return view(8 * n + i, {9}, {-n}); }},
      {"every nth row", [&](auto i) { return view(5 * i, {3, 5}, {5 * n, 1}); }},
      {"columns in steps", [&](auto i) { return view(i, {9}, {n * (2 + i % 50)}); }},
      {"diagonals", [&](auto i) { return view(i, {9}, {n + 1}); }},
      {"blocks", [&](auto i) { return view(i / 1024 * 4 * n + i % 1024 * 4, {4, 4}, {n, 1}); }},
      {"staggered blocks",
       [&](auto i) { return view((i / 64 * 2 + i % 2) * 128 + i % 64 * 2, {2, 2}, {128, 1}); }},
      {"a middle axis", [&](auto i) { return view(6 * i, {3, 3}, {6 * n, 2}); }},
      {"two of four axes",
       [&](auto i) { return view(i / 64 * 192 + i % 64, {2, 3}, {64 * 192, 64}); }},
      {"columns and a strip",
       [&](auto i) { return i % 2 == 0 ? view(i / 2, {n}, {n}) : view(i * n + n / 2, {7}, {1}); }},
  };
  for (const auto& [name, member] : families) {
    INFO(name);
    std::deque<Tensor> views;
    std::vector<signature::Footprint> all;
    const auto add = [&](std::int64_t i) {
      all.push_back(signature::footprint_of(views.emplace_back(member(i))));
      all.back().is_written = true;
    };
    for (std::int64_t i = 0; i < n; ++i) add(i);
    signature::ConflictSearch search;
    CHECK_FALSE(search.find(all));
    CHECK(search.comparisons() < 100 * n);
    add(n / 3);
    CHECK(search.find(all));
  }
}

TEST_CASE_METHOD(Host, "the columns of one matrix serve as three arguments") {
  std::vector<float> rows{1, 5, 0, 2, -5, 0};
  const auto column = [&](int i) { return Tensor(&rows[i], DType::f32, {2}).with_strides({3}); };
  lion({column(0), column(1), column(2), 0.25, {"beta2", 0.5}});
  CHECK(rows == std::vector<float>{0.75, 5, 2.5, 2.25, -5, -2.5});
}

}  // namespace
}  // namespace kiln::test::overlap_test
