#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::layouts_test {
namespace {

using Sizes = std::vector<std::int64_t>;

constexpr std::int64_t guard = 40;

/// A view with guard elements on both sides, in memory where each element has a value of its own.
struct View {
  Sizes shape, strides;
  std::int64_t first = guard, span = 1;

  View(Sizes sizes, Sizes steps, std::int64_t shift)
      : shape(std::move(sizes)), strides(std::move(steps)) {
    first += shift;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      const std::int64_t reach = std::max<std::int64_t>(shape[axis] - 1, 0) * strides[axis];
      first -= std::min<std::int64_t>(reach, 0);
      span += std::abs(reach);
    }
  }

  template <typename T>
  [[nodiscard]] std::vector<T> contents() const {
    std::vector<T> values(span + 3 * guard);
    std::iota(values.begin(), values.end(), T{1});
    return values;
  }

  [[nodiscard]] std::int64_t position_of(std::int64_t element) const {
    std::int64_t position = first;
    for (std::size_t axis = shape.size(); axis-- > 0; element /= shape[axis]) {
      position += element % shape[axis] * strides[axis];
    }
    return position;
  }

  [[nodiscard]] Tensor in(const Memory& memory, DType dtype) const {
    return memory.tensor(dtype, shape, first).with_strides(strides);
  }
};

struct Case {
  View x, y;
};

Case strided(const Sizes& shape, Sizes x, Sizes y) {
  return {{shape, std::move(x), 0}, {shape, std::move(y), 0}};
}

Case dense(std::int64_t size, std::int64_t shift_x, std::int64_t shift_y) {
  return {{{size}, {1}, shift_x}, {{size}, {1}, shift_y}};
}

std::vector<Case> cases() {
  Sizes rising(16);
  for (std::size_t axis = 0; axis < rising.size(); ++axis) rising[axis] = 1L << axis;
  std::vector<Case> result{
      strided({}, {}, {}),
      strided({3, 0, 2}, {7, 2, 1}, {0, -1, 5}),
      strided({1, 5, 1}, {99, 1, -4}, {0, 1, 0}),
      strided({3000}, {-1}, {2}),
      strided({37, 61}, {1, 37}, {1, 37}),
      strided({37, 61}, {61, 1}, {1, 37}),
      strided({37, 61}, {-64, 1}, {0, 1}),
      strided({37, 61}, {61, 1}, {0, 0}),
      strided({3, 4, 5, 6}, {1, -100, 3, 16}, {120, 30, 6, 1}),
      strided(Sizes(16, 2), rising, Sizes(rising.rbegin(), rising.rend())),
  };
  for (const std::int64_t size : {0, 1, 7, 8, 31, 1023, 2047, 2048, 2049, 4100}) {
    for (const auto& [x, y] : {std::pair{0, 0}, {1, 0}, {0, 3}, {2, 2}})
      result.push_back(dense(size, x, y));
  }
  result.push_back(dense(150'001, 1, 1));
  return result;
}

/// Runs x[i] = x[i] * 3 + y[i] + i * weight on every case, and compares all of memory.
void check_cases(const Backend& backend, bool as_list, std::uint32_t weight) {
  const Kernel kernel =
      backend.runtime().parse(fmt::format("kernel k(x: inout u32[*n], y: u16[*n]) {{ each i in n "
                                          "{{ x[i] = x[i] * 3 + u32(y[i]) {} }} }}",
                                          weight > 0 ? fmt::format("+ u32(i) * {}", weight) : ""));
  const std::vector<Case> all = cases();
  std::vector<Memory> memory;
  std::vector<Tensor> xs;
  std::vector<Tensor> ys;
  for (const auto& [x, y] : all) {
    ys.push_back(
        y.in(memory.emplace_back(backend.upload(y.contents<std::uint16_t>())), DType::u16));
    xs.push_back(
        x.in(memory.emplace_back(backend.upload(x.contents<std::uint32_t>())), DType::u32));
    if (!as_list) kernel({xs.back(), ys.back()});
  }
  if (as_list) kernel({xs, ys});

  for (std::size_t k = 0; k < all.size(); ++k) {
    const auto& [x, y] = all[k];
    const auto addends = y.contents<std::uint16_t>();
    auto expected = x.contents<std::uint32_t>();
    for (std::int64_t i = 0; i < xs[k].size(); ++i) {
      std::uint32_t& element = expected[x.position_of(i)];
      element = element * 3 + addends[y.position_of(i)] + i * weight;
    }
    INFO(fmt::format("{}, case {}: [{}]", backend.name(), k, fmt::join(x.shape, ",")));
    CHECK((memory[2 * k + 1].download<std::uint32_t>() == expected));
  }
}

TEST_CASE("any shape, stride and alignment is updated, and no byte beside it") {
  for (const Backend& backend : Backend::all()) check_cases(backend, false, 0);
}

TEST_CASE("a list may mix layouts, and an index counts in row-major order in each") {
  for (const Backend& backend : Backend::all()) check_cases(backend, true, 1000);
}

TEST_CASE("an empty tensor needs no memory, and an empty list no binary") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel lion = backend.runtime().kernel("lion");
    const std::vector<Tensor> none;
    lion({none, none, none, 0.1});
    CHECK_THAT(message_of<ArgumentError>([&] { lion({none, none, none, true}); }),
               contains("argument 'lr' must be a real scalar, but got the bool true"));
    CHECK(backend.runtime().stats().compiles == 0);
    const Tensor empty(nullptr, DType::f32, {4, 0}, backend.device());
    lion({empty, empty, empty, 0.1});
    CHECK(backend.runtime().stats().launches == 0);
  }
}

TEST_CASE("named axes take any strides, and repeat where they are declared to") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel add = backend.runtime().parse(R"(
      kernel add(x: inout i32[rows, columns], y: i32[rows | 1, columns | 1]) {
        each i in rows * columns {
          let row, column = i / columns, i % columns
          x[row, column] += y[row, column]
        }
      })");
    const Memory x = backend.zeros<int>(6);
    const Memory y = backend.upload(std::vector{1, 2, 3, 10, 20});
    const Tensor transposed = x.tensor(DType::i32, {2, 3}).with_strides({1, 2});
    add({transposed, y.tensor(DType::i32, {1, 3})});
    add({transposed, y.tensor(DType::i32, {2, 1}, 4).with_strides({-1, 7})});
    CHECK(x.download<int>() == std::vector{21, 11, 22, 12, 23, 13});
  }
}

TEST_CASE("compiled code reads zero outside a tensor, and writes nothing there") {
  for (const Backend& backend : Backend::compiled()) {
    INFO(backend.name());
    const Memory memory = backend.upload(std::vector{9, 1, 2, 9, 9, 5, 5, 5, 5, 9, 9});
    backend.runtime().parse(R"(kernel k(x: i32[n], y: out i32[m]) {
      each i in 7 { y[i - 1] = x[i - 2] } })")(
        {memory.tensor(DType::i32, {2}, 1), memory.tensor(DType::i32, {4}, 5)});
    CHECK(memory.download<int>() == std::vector{9, 1, 2, 9, 9, 0, 1, 2, 0, 9, 9});
  }
}

}  // namespace
}  // namespace kiln::test::layouts_test
