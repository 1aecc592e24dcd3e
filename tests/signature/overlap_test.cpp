#include "src/signature/overlap.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <random>
#include <set>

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
    std::byte* data = &memory_[memory_.size() / 2 + between(0, 8) * size_of(dtype)];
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

TEST_CASE_METHOD(Host, "the columns of one matrix serve as three arguments") {
  std::vector<float> rows{1, 5, 0, 2, -5, 0};
  const auto column = [&](int i) { return Tensor(&rows[i], DType::f32, {2}).with_strides({3}); };
  lion({column(0), column(1), column(2), 0.25, {"beta2", 0.5}});
  CHECK(rows == std::vector<float>{0.75, 5, 2.5, 2.25, -5, -2.5});
}

}  // namespace
}  // namespace kiln::test::overlap_test
