#include <array>
#include <functional>

#include "tests/language/examples.hpp"
#include "tests/tiles/scheduling.hpp"

namespace kiln::test::slices_test {
namespace {

constexpr int side = 80;

/// `t` is the corner of `x`, `r` and `c` index the corner of `y`, and `k` is 3.
Call call_of(const std::string& body, ir::Shape from, ir::Shape to, DType dtype = DType::f32) {
  return {fmt::format("kernel f<T: {}>(x: T[n, n], picks: i64[n, n], y: inout T[n, n], k: i32) {{\n"
                      "grid p in 1 {{ let t = x[row_index({}), column_index({})]\n"
                      "let r, c = row_index({}), column_index({})\n{} }} }}",
                      name_of(dtype), from.rows, from.columns, to.rows, to.columns, body),
          {{"x", Array::integers(dtype, {side, side}, -5, 5, 1)},
           {"picks", Array::integers(DType::i64, {side, side}, -1, 12, 2)}},
          {{"y", Array::filled(dtype, {side, side}, 0)}},
          {{"k", 3}}};
}

struct Indexing {
  std::string text;
  /// Of the row, the column, and the element of `picks` there.
  std::function<std::array<int, 2>(int, int, int)> at;
};

const std::vector<Indexing>& indexings() {
  static const std::vector<Indexing> all{
      {"r, c + 3", [](int r, int c, int) { return std::array{r, c + 3}; }},
      {"r, 2 * c - 5", [](int r, int c, int) { return std::array{r, 2 * c - 5}; }},
      {"9 - r, c ^ 1", [](int r, int c, int) { return std::array{9 - r, c ^ 1}; }},
      {"r - k, u32(c - k)", [](int r, int c, int) { return std::array{r - 3, c - 3}; }},
      {"c, r", [](int r, int c, int) { return std::array{c, r}; }},
      {"r, picks[r, c]", [](int r, int, int pick) { return std::array{r, pick}; }},
      {"i8(picks[r, c]), c / 2", [](int, int c, int pick) { return std::array{pick, c / 2}; }},
      {"r + c, picks[r, c] << 32 >> 32",
       [](int r, int c, int pick) { return std::array{r + c, pick}; }},
      {"r + 0 * c, (picks[r, c] << 32) + 1",
       [](int r, int, int pick) { return std::array{r, pick == 0 ? 1 : -1}; }}};
  return all;
}

/// Adds a gather from a tile of `whole` to one of `part`, or the scatter that is its reverse.
void add_problem(std::map<std::string, Problem>& problems, const Indexing& indexing,
                 ir::Shape whole, ir::Shape part, DType dtype, bool scatters) {
  const Call call = call_of(
      scatters ? fmt::format("y[row_index({1}), column_index({2})] = scatter_add(t, {0}, {1}, {2})",
                             indexing.text, whole.rows, whole.columns)
               : fmt::format("y[r, c] = t[{}]", indexing.text),
      scatters ? part : whole, part, dtype);
  const Values& x = call.inputs.at("x").values;
  Values y(x.size());
  for (int r = 0; r < part.rows; ++r) {
    for (int c = 0; c < part.columns; ++c) {
      const int own = r * side + c;
      const auto [i, j] = indexing.at(r, c, static_cast<int>(call.inputs.at("picks").values[own]));
      if (i < 0 || i >= whole.rows || j < 0 || j >= whole.columns) continue;
      y[scatters ? i * side + j : own] += x[scatters ? own : i * side + j];
    }
  }
  problems[fmt::format("{} of {} x {}, {}", indexing.text, whole.rows, whole.columns,
                       name_of(dtype))] = {call, expecting({{"y", y}})};
}

TEST_CASE("a tile is indexed as a tensor is, and reads 0 outside") {
  constexpr std::array dtypes{DType::f32, DType::bf16, DType::i8, DType::f64};
  constexpr auto shapes = std::to_array<std::array<ir::Shape, 2>>({{{{32, 64}, {32, 32}}},
                                                                   {{{13, 21}, {17, 37}}},
                                                                   {{{1, 70}, {1, 9}}},
                                                                   {{{33, 1}, {5, 1}}},
                                                                   {{{1, 1}, {4, 4}}}});
  std::map<std::string, Problem> problems;
  for (std::size_t i = 0; i < indexings().size(); ++i) {
    for (const std::size_t k : {i % 2, 2 + i % 3})
      add_problem(problems, indexings()[i], shapes[k][0], shapes[k][1], dtypes[(i + k) % 4], false);
  }
  check_everywhere(problems);
}

TEST_CASE("scatter_add sums the values that name each element") {
  std::map<std::string, Problem> problems;
  for (const Indexing& indexing : indexings())
    add_problem(problems, indexing, {7, 18}, {9, 11}, DType::f32, true);
  add_problem(problems, indexings()[0], {4, 40}, {4, 1}, DType::i32, true);
  check_everywhere(problems);
}

Call slices_of_dots() {
  return call_of(R"(let s = dot(t, t)
                    let turned = dot(t, t[row_index(64), column_index(8)])
                    var u = s[r, c + 32] + s[r ^ 8, c] + s[63 - r, c] + turned[r, c % 8] + s[5, 7]
                    for j in 0..k { u += dot(t, x[i32(s[j, 0]) % 8 + row_index(64), c])[r, c ^ 1] }
                    y[r, c] = T(i32(u) % 101))",
                 {64, 64}, {64, 32}, DType::f16);
}

TEST_CASE("the results of dots are indexed, and an element of one may steer a load") {
  const Call call = slices_of_dots();
  check_everywhere(
      {{"dots", {call, expecting({{"y", run(reference_runtime(), call).at("y").values}})}}});
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  CHECK_THAT(compiled_for("sm_90a", call), contains("shfl.sync.idx") && !contains(".local"));
}

TEST_CASE("a mask, a record and a formula are indexed too") {
  const Call call = call_of(R"(let both = {t, c, is_odd = r % 2 == 1}[r + 1, 3 - c where c != 1]
                               y[r, c] = select(both.is_odd, both.t, T(both.c)))",
                            {4, 4}, {4, 4});
  Values y(call.outputs.at("y").values);
  for (int r = 0; r < 3; ++r) {
    for (const int c : {0, 2, 3})
      y[r * side + c] = r % 2 == 0 ? call.inputs.at("x").values[(r + 1) * side + 3 - c] : 3 - c;
  }
  check_everywhere({{"record", {call, expecting({{"y", y}})}}});
}

TEST_CASE("a tile's shape is a constant, also where a loop gives it") {
  const Call call = call_of(R"(var sum = T(0)
                               for j in 0..k { sum += t }
                               var part = sum
                               if columns_of(sum) > 4 { part = sum[0, column_index(columns_of(sum) / 2)] }
                               y[0, 0], y[0, 1] = T(rows_of(sum)), T(columns_of(part))
                               y[0, 2] = T(rows_of(part) + columns_of(k)))",
                            {3, 10}, {1, 1});
  Values y(call.outputs.at("y").values);
  std::ranges::copy(Values{3, 5, 2}, y.begin());
  check_everywhere({{"shapes", {call, expecting({{"y", y}})}}});
}

TEST_CASE("a tile's size counts as a constant where an update is proved to be a program's own") {
  CHECK_NOTHROW(parsed(R"(kernel k(x: f32[n], y: inout f32[n]) { grid p in 4 {
    let t = x[p * 8 + column_index(8)] let size = columns_of(t)
    y[p * size + column_index(size)] += t } })"));
}

TEST_CASE("on a GPU, elements that stay in their warp are shuffled") {
  const auto outline = [](const std::string& indices) {
    return Scheduled(
               "kernel f(x: f32[m, n], y: out f32[m, n], k: i32) { grid p in 1 {\n"
               "let r, c = row_index(32), column_index(128) y[r, c] = x[r, c][" +
               indices + "] } }")
        .outline("shuffle gather store_shared");
  };
  CHECK(outline("r, c - 1") == "consumers { shuffle }");
  CHECK(outline("r, 127 - c") == "consumers { shuffle }");
  CHECK(outline("r - 1, c") == "consumers { store_shared:tile gather }");
  CHECK(outline("r, c - k") == "consumers { store_shared:tile gather }");
}

TEST_CASE("slices print as text that parses back") {
  check_prints_as_itself(
      call_of("y[r, c] = T(scatter_add(f32(t[r, c + rows_of(t)]), r, c / 2, 2, 2))", {2, 2}, {2, 2})
          .kernel);
}

TEST_CASE("mistakes in indexing a tile are named") {
  const auto in_grid = [](const std::string& body) {
    return error_of("grid p in 1 { let t = x[column_index(4)]\n" + body + " }");
  };
  CHECK_THAT(in_grid("y[0] = t[1]"), contains("a tile is read with two indices"));
  CHECK_THAT(in_grid("t[0, 1] = 2"), contains("changed with 'select'"));
  CHECK_THAT(in_grid("y[0] = t[0, 0.5]"), contains("an index"));
  CHECK_THAT(in_grid("y[0] = row_sum(t[column_index(2), column_index(3)])"),
             contains("1 x 2, where 1 x 3 is needed"));
  CHECK_THAT(in_grid("y[0] = row_sum(scatter_add(t, 0, column_index(3), 1, 2))"),
             contains("1 x 3, where 1 x 4 is needed"));
  CHECK_THAT(
      in_grid(
          "var u = t for j in 0..2 { u = u[0, column_index(columns_of(u) + 1)] } y[0] = u[0, 0]"),
      contains("this size is needed to work out the shape that it is taken from"));
  CHECK_THAT(error_of("each i in n { y[i] = x[i][0, 0] }"), contains("needs a 'grid'"));
}

}  // namespace
}  // namespace kiln::test::slices_test
