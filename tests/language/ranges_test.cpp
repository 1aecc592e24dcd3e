#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "tests/language/fixture.hpp"
#include "tests/language/random_masks.hpp"

namespace kiln::test::ranges_test {
namespace {

/// For each pair of tiles of 4 tokens, from token -8 on: the two bounds, and the least and the
/// greatest of the function's own values.
std::vector<std::int64_t> bounds_of(const std::string& function, const std::vector<int>& ids,
                                    const std::vector<std::int64_t>& wide) {
  static const Backend backend(Backend::Kind::interpreter);
  const Kernel kernel = backend.runtime().parse(fmt::format(
      R"(kernel k(ids: i32[n], wide: i64[n], y: out i64[6, 6, 4]) {{
           let f = fn(query, key) => {}
           grid i in 6 {{
             let queries, tiles = i * 4 - 8 + column_index(4), row_index(6)
             let low, high = row_bounds(f, queries, tiles * 4 - 8 + column_index(4))
             y[i, tiles, 0], y[i, tiles, 1] = i64(low), i64(high)
             for j in 0..i32(6) {{
               let all = i64(f(transpose(queries), j * 4 - 8 + column_index(4)))
               y[i, j, 2], y[i, j, 3] = row_min(column_min(all)), row_max(column_max(all))
             }}
           }}
         }})",
      function));
  const Memory narrow = backend.upload(ids);
  const Memory broad = backend.upload(wide);
  const Memory y = backend.zeros<std::int64_t>(144);
  kernel({narrow.tensor(DType::i32), broad.tensor(DType::i64), y.tensor(DType::i64, {6, 6, 4})});
  return y.download<std::int64_t>();
}

TEST_CASE("a function's bounds hold every value that it gives") {
  constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max();
  int bounded = 0;
  for (int seed = 0; seed < 400; ++seed) {
    Dice dice(seed);
    std::vector<int> ids(14);
    std::vector<std::int64_t> wide(14);
    for (int i = 0; i < 14; ++i) {
      ids[i] = dice.one_in(4) ? dice.pick({-3, 9, 2147483647, -2147483647 - 1}) : i / 5;
      wide[i] = dice.one_in(3) ? dice.pick({most, -most - 1, most / 2, most >> 31}) : i - 4;
    }
    RandomMask random(seed);
    const int depth = 1 + seed % 3;
    const std::string function = seed % 2 == 0 ? random.condition(depth) : random.integer(depth);
    INFO(function);
    const std::vector<std::int64_t> y = bounds_of(function, ids, wide);
    bool holds = true;
    for (std::size_t i = 0; i < y.size(); i += 4) {
      holds &= y[i] <= y[i + 2] && y[i + 3] <= y[i + 1];
      bounded += y[i] == y[i + 2] && y[i + 3] == y[i + 1] ? 1 : 0;
    }
    REQUIRE(holds);
  }
  CHECK(bounded > 400 * 36 / 4);
}

TEST_CASE("the bounds of the usual masks are tight") {
  const std::vector<int> ids{0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 2, 2, 2, 2, 2, 2};
  const std::string function = GENERATE(
      "key <= query", "abs(query - key) < 6", "key < 3 or key <= query", "ids[query] == ids[key]",
      "(query + 8) / 8 == (key + 8) / 8", "(query - key + 64) % 16 < 8",
      "wide[query] - wide[key] >= 1", "ids[(query + 8) / 8 * 4 + (key + 8) / 8] > 0");
  INFO(function);
  const std::vector<std::int64_t> y = bounds_of(function, ids, {ids.begin(), ids.end()});
  for (std::size_t i = 0; i < y.size(); i += 4)
    REQUIRE(std::pair(y[i], y[i + 1]) == std::pair(y[i + 2], y[i + 3]));
}

TEST_CASE("a function varies unless it ignores its argument, or reads along an axis that repeats") {
  for (const Backend& backend : Backend::all()) {
    const Kernel kernel = backend.runtime().parse(R"(
        kernel k(x: f32[n], t: f32[n | 1, 2], absent: f32[n]?, y: out i32[7]) {
          let optional = fn(i) { var v = f32(0) if present(absent) { v = absent[i] } return v }
          y[0], y[1] = i32(varies(fn(i) => x[0] + 1, n)), i32(varies(fn(i) => i > 2, n))
          y[2], y[3] = i32(varies(fn(i) => t[i, 0], n)), i32(varies(fn(i) => t[0, i], 2))
          y[4], y[5] = i32(varies(fn(i) => t[i, 0], n + 1)), i32(varies(optional, n))
          y[6] = i32(varies(fn(i) { var v = 0 for j in 0..i { v += 1 } return v }, n))
        })");
    const Memory x = backend.zeros<float>(6);
    const Memory y = backend.zeros<int>(7);
    for (const int rows : {1, 3}) {
      kernel({x.tensor(DType::f32, {3}),
              x.tensor(DType::f32, {rows, 2}),
              {"y", y.tensor(DType::i32)}});
      CHECK(y.download<int>() == std::vector{0, 1, rows > 1 ? 1 : 0, 1, 1, 0, 1});
    }
  }
}

TEST_CASE("a function gathers if an index depends on its argument") {
  check_body(R"(y[0], y[1] = f32(gathers(fn(i) => x[i / 2] > 0, n)), f32(gathers(fn(i) => x[i], n))
                y[2] = f32(gathers(fn(i) => x[0] + f32(i), n)))",
             {1, 1, 0});
}

TEST_CASE("a function's operations are those that depend on its argument") {
  check_body(R"(y[0], y[1] = f32(operations(fn(i) => i, n)), f32(operations(fn(i) => f32(i), n))
                y[2] = f32(operations(fn(i) => x[i / 2] + x[n - 1] * 2, n)))",
             {0, 0, 3});
}

TEST_CASE("kernels that ask about different axes have different keys") {
  const Backend backend(Backend::Kind::cpu);
  const Memory x = backend.zeros<float>(3);
  const Memory y = backend.zeros<int>(1);
  for (const auto& [indices, expected] : {std::pair("i, 0", 0), {"0, i", 1}}) {
    backend.runtime().parse(fmt::format(
        "kernel k(t: f32[3 | 1, 3], y: out i32[1]) {{ y[0] = i32(varies(fn(i) => t[{}], 3)) }}",
        indices))({x.tensor(DType::f32, {1, 3}), y.tensor(DType::i32)});
    CHECK(y.download<int>() == std::vector{expected});
  }
}

TEST_CASE("only bools and signed integers have bounds") {
  const Backend backend(Backend::Kind::interpreter);
  CHECK_THAT(message_of<CompileError>([&] {
               (void)backend.runtime().parse(R"(kernel k(y: out f32[1]) { grid i in 1 {
                   let low, high = row_bounds(fn(a, b) => f32(a + b), i, i) } })");
             }),
             contains("'row_bounds'") && contains("f32"));
}

}  // namespace
}  // namespace kiln::test::ranges_test
