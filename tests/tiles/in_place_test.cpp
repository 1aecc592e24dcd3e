// Grids that read what they write. The values are small whole numbers, so results are exact.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "tests/support/catch.hpp"
#include "tests/tiles/harness.hpp"

namespace kiln::test::in_place_test {
namespace {

using Row = std::span<double>;

constexpr std::int64_t rows = 37;
constexpr std::int64_t columns = 200;

std::string kernel_with(const std::string& body, const std::string& mode = "inout") {
  return fmt::format(
      "kernel f(x: {} f32[m, n], flat: inout f32[size]?, ids: i32[count]?, k: i32 = 0) {{\n"
      "let w, half, blocks = i32(n), i32(n) / 2, ceil_div(i32(m), 16)\n"
      "scratch s: f32[m, n]\n{}\n}}",
      mode, body);
}

struct Update {
  std::string name;
  std::string body;
  /// Does the same to the row with this number.
  std::function<void(Row, std::int64_t)> oracle;
  std::string mode = "inout";
};

int failures_of(const std::vector<Update>& updates) {
  std::vector<Case> cases;
  for (const Update& update : updates) {
    for (const Layout layout : {Layout::dense, Layout::transposed}) {
      const Call call{kernel_with(update.body, update.mode),
                      {},
                      {{"x", Array::integers(DType::f32, {rows, columns}, -9, 9, 1).in(layout)}}};
      std::vector<double> expected = call.outputs.at("x").values;
      for (std::int64_t row = 0; row < rows; ++row)
        update.oracle(Row(expected).subspan(row * columns, columns), row);
      const Judge judge = [=](const Arrays& got) { return mismatch(got.at("x"), expected); };
      cases.push_back({update.name, [=](Backend::Kind) { return Problem{call, judge}; }});
    }
  }
  return failures_in(cases, 2);
}

/// Each program has 16 rows, `r`.
std::string by_rows(const std::string& body) {
  return "grid i in blocks { let r = i * 16 + row_index(16)\n" + body + " }";
}

void doubled(Row x, std::int64_t /*row*/) {
  for (double& value : x) value *= 2;
}

void halves_swapped(Row x, std::int64_t /*row*/) { std::ranges::rotate(x, x.begin() + 100); }

void reversed(Row x, std::int64_t /*row*/) { std::ranges::reverse(x); }

TEST_CASE("a program updates its own part in a loop", "[memcheck]") {
  CHECK(failures_of({
            {"by a loop's index",
             by_rows("for j in 0..ceil_div(w, 64) { let c = j * 64 + column_index(64)\n"
                     "x[r, c] = x[r, c] * 2 }"),
             doubled},
            {"by a carried index",
             by_rows("var c = column_index(64)\n"
                     "for j in 0..ceil_div(w, 64) { x[r, c] *= 2; c += 64 }"),
             doubled},
            {"programs that take turns along a row",
             "grid row in m, p in 2 { for t in 0..k + 4 {\n"
             "let c = (t * 2 + p) * 32 + column_index(32); x[row, c] *= 2 } }",
             doubled},
            {"the same elements again and again",
             by_rows("for j in 0..k + 3 { x[r, column_index(256)] *= -2 }"),
             [](Row x, std::int64_t) {
               for (double& value : x) value *= -8;
             }},
            {"windows that overlap",
             by_rows("for j in 0..k + 5 { x[r, j * 3 + column_index(64)] += 1 }"),
             [](Row x, std::int64_t) {
               for (int j = 0; j < 5; ++j) {
                 for (double& value : x.subspan(j * 3UL, 64)) value += 1;
               }
             }},
            {"a running sum of scalars",
             "grid row in m { for j in 1..n { x[row, j] += x[row, j - 1] } }",
             [](Row x, std::int64_t) { std::partial_sum(x.begin(), x.end(), x.begin()); }},
        }) == 0);
}

TEST_CASE("a program moves values within its own part", "[memcheck]") {
  CHECK(
      failures_of({
          {"halves of its rows",
           by_rows("let c = column_index(100); x[r, c], x[r, c + 100] = x[r, c + 100], x[r, c]"),
           halves_swapped},
          {"halves that programs share",
           "grid row in m, j in ceil_div(half, 32) { let c = j * 32 + column_index(32)\n"
           "let low, high = x[row, c], x[row, half + c]\n"
           "x[row, c where c < half], x[row, half + c where c < half] = high, low }",
           halves_swapped},
          {"neighbours",
           "grid row in m, j in ceil_div(half, 32) { let c = 2 * (j * 32 + column_index(32))\n"
           "x[row, c], x[row, c + 1] = x[row, c + 1], x[row, c] }",
           [](Row x, std::int64_t) {
             for (std::size_t i = 0; i < x.size(); i += 2) std::swap(x[i], x[i + 1]);
           }},
          {"a reversal in one statement",
           by_rows("let c = column_index(256); x[r, c] = x[r, w - 1 - c]"), reversed},
          {"a shift in one statement", by_rows("let c = column_index(256); x[r, c + 1] = x[r, c]"),
           [](Row x, std::int64_t) { std::shift_right(x.begin(), x.end(), 1); }},
          {"a value that is used after its element has changed",
           by_rows("let c = column_index(256); let old = x[r, c] * 3\n"
                   "x[r, c] = 1; if k == 0 { x[r, c] = old - x[r, c] }"),
           [](Row x, std::int64_t) {
             for (double& value : x) value = value * 3 - 1;
           }},
      }) == 0);
}

TEST_CASE("a program reads what it has written", "[memcheck]") {
  CHECK(failures_of({
            {"through scratch",
             by_rows("let c = column_index(256); s[r, c] = x[r, c]; x[r, c] = s[r, w - 1 - c]"),
             reversed},
            {"a scalar from a tile, and a tile from a scalar",
             "grid row in m { let c = column_index(256)\n"
             "x[row, c] *= 2; x[row, 3] = x[row, 150] + 1; x[row, c] += x[row, 3] }",
             [](Row x, std::int64_t row) {
               doubled(x, row);
               const double third = x[3] = x[150] + 1;
               for (double& value : x) value += third;
             }},
            {"as a factor of a dot",
             by_rows("let c, d = column_index(32), row_index(32); x[r, c] += 1\n"
                     "x[r, c] = dot(x[r, c], f32(d + c == 31))"),
             [](Row x, std::int64_t) {
               for (double& value : x.first(32)) value += 1;
               std::ranges::reverse(x.first(32));
             }},
            {"as an index, which then changes",
             "grid row in m { let c = column_index(64); s[row, c] = f32(c + 64)\n"
             "let at = i32(s[row, c]); s[row, c] = 0; x[row, c] = x[row, at] }",
             [](Row x, std::int64_t) { std::ranges::copy(x.subspan(64, 64), x.begin()); }},
            {"in part, in a tensor whose old contents do not count",
             by_rows("let c = column_index(256); x[r, c where c < 50] = 7; x[r, c] += 1"),
             [](Row x, std::int64_t) {
               std::ranges::fill(x, 1);
               std::ranges::fill(x.first(50), 8);
             },
             "out"},
        }) == 0);
}

TEST_CASE("a program reads in one arm of a branch, and writes in the other") {
  CHECK(failures_of({
            {"else",
             "grid row in m { let c = column_index(256); var v = f32(c)\n"
             "for j in 0..k + 2 { if (row + j) % 2 == 0 { x[row, c] = v } else { v = -x[row, c] } "
             "} }",
             [](Row x, std::int64_t row) {
               for (std::size_t c = 0; c < x.size(); ++c)
                 x[c] = row % 2 == 0 ? static_cast<double>(c) : -x[c];
             }},
        }) == 0);
}

TEST_CASE("cross entropy makes both of its passes in one grid") {
  const Call call{R"(kernel f(x: inout f32[m, v], target: i64[m], loss: out f32[m]) {
      grid row in m {
        var top, total = f32(-inf), f32(0)
        for j in 0..ceil_div(i32(v), 64) {
          let c = j * 64 + column_index(64)
          let s = select(c < i32(v), x[row, c], -inf)
          let next = max(top, row_max(s))
          total, top = total * exp(top - next) + row_sum(exp(s - next)), next
        }
        loss[row] = top + log(total) - x[row, target[row]]
        for j in 0..ceil_div(i32(v), 64) {
          let c = j * 64 + column_index(64)
          x[row, c] = exp(x[row, c] - top) / total
        }
        x[row, target[row]] -= 1
      } })",
                  {{"target", Array::integers(DType::i64, {rows}, 0, columns - 1, 2)}},
                  {{"x", Array::normal(DType::f32, {rows, columns}, 1)},
                   {"loss", Array::filled(DType::f32, {rows}, 0)}}};
  std::vector<double> gradient = call.outputs.at("x").values;
  std::vector<double> loss;
  for (std::int64_t row = 0; row < rows; ++row) {
    const Row x = Row(gradient).subspan(row * columns, columns);
    const auto target = static_cast<std::size_t>(call.inputs.at("target").values[row]);
    for (double& value : x) value = std::exp(value);
    const double total = std::accumulate(x.begin(), x.end(), 0.0);
    for (double& value : x) value /= total;
    loss.push_back(-std::log(x[target]));
    x[target] -= 1;
  }
  const Judge judge = [&](const Arrays& got) {
    return mismatch(got.at("x"), gradient, 1e-6) + mismatch(got.at("loss"), loss, 1e-5);
  };
  CHECK(failures_in({{"cross entropy", [&](Backend::Kind) { return Problem{call, judge}; }}}) == 0);
}

void parse(const std::string& body) {
  static_cast<void>(Runtime(Options()).parse(kernel_with(body)));
}

TEST_CASE("accesses that stay within one program are accepted") {
  const std::string body = GENERATE(
      "grid i in m { let c = column_index(8); x[i + 1, c] -= x[0, c] }",
      "grid i in m { let c = column_index(8); if i > k { x[i, c] -= x[k, c] } }",
      "grid i in m { let c = i * 16 + column_index(8); flat[c] = flat[c + 8] }",
      "grid i in m { for j in 0..k { let c = j * 8 + column_index(8)\n"
      "flat[i * w + c where c < w] = flat[i * w + c] * 2 } }",
      "grid i in m { let c = column_index(8); x[i, c] = x[i, ids[c]] }",
      "grid i in m { let at, c = distinct(ids[i]), column_index(8); x[at, c] = x[at, c + 8] }",
      "grid i in m, j in n { let old = x[i, 0]; if j == 0 { x[i, 0] = old + 1 } }",
      "grid i in m { if k > 0 { x[i, 0] = 1 } else { s[i, 0] = x[0, 0] } }",
      "grid i in 1 { x[row_index(8), column_index(8)] = transpose(x[row_index(8), ids[0]]) }");
  INFO(body);
  CHECK_NOTHROW(parse(body));
}

TEST_CASE("a read of what another program may write is refused") {
  const std::string body = GENERATE(
      "grid i in m { let c = column_index(8); x[i, c] = x[i + 1, c] }",
      "grid i in m { let c = column_index(8); x[i, c] -= x[0, c] }",
      "grid i in m { let c = column_index(8); x[i + k, c] -= x[0, c] }",
      "grid i in m { let c = column_index(8); if i >= k { x[i, c] -= x[k, c] } }",
      "grid i in m { let c = i * 8 + column_index(8); flat[c] = flat[c + 1] }",
      "grid i in m { let c = i * 8 + column_index(8); flat[c] = flat[c - 1] }",
      "grid i in m { let c = i * 16 + column_index(8); flat[c] = flat[c + 9] }",
      "grid i in m { let c = i * 8 + column_index(8); flat[c] = flat[c + k] }",
      "grid i in m { let c = column_index(8); flat[i * 8 + c] = flat[i * 16 + c] }",
      "grid i in m, j in n { let c = j * 8 + column_index(8); x[i, c] = x[i, c + half] }",
      "grid i in m, j in n { let c = j * 8 + column_index(8)\n"
      "x[i, c where c <= half] = x[i, c + half] }",
      "grid i in m, j in n { x[i, j] = x[j, i] }",
      "grid i in m, j in n { if j == 0 { x[i, 0] = 1 } else { s[i, j] = x[i, 0] } }",
      "grid i in m, j in n { let old = x[i, 0]; if j == 0 { x[i, 0] = 1 }; s[i, j] = old }",
      "grid i in m { let c = column_index(8)\n"
      "flat[i * w + c where c < w] = row_sum(flat[i * w + c]) }",
      "grid i in m { for j in 0..2 { if j > 0 { x[i, 0] = 1 } else { s[i, 0] = x[0, 0] } } }",
      "grid i in m { x[distinct(ids[i]), 0] = x[distinct(ids[i + 1]), 0] }",
      "grid i in m { s[i, 0] = 1; x[i, 0] = s[i64(ids[i]), 0] }");
  INFO(body);
  CHECK_THAT(message_of<CompileError>([&] { parse(body); }),
             contains("is written here, and another program may read the same element") &&
                 contains("note: it is read at <text>:"));
}

TEST_CASE("an update in a loop is refused if its indices may repeat") {
  const std::string body = GENERATE(
      "grid i in m { for j in 0..k { flat[i * 8 + j * 8 + column_index(8)] += 1 } }",
      "grid i in m { var c = i * 8 + column_index(8); for j in 0..2 { flat[c] += 1; c += 8 } }",
      "grid i in m { for j in 0..k { x[i, j + column_index(8) / 2] += 1 } }",
      "grid i in m { var c = column_index(8); for j in 0..2 { x[i, c] += 1; c /= 2 } }",
      "grid i in m { var c = i32(0); for j in 0..2 { x[i, c] += 1; c = ids[column_index(8)] } }",
      "grid i in m { let c = column_index(8) - 4; flat[i * w + c where c < w] += 1 }");
  INFO(body);
  CHECK_THAT(message_of<CompileError>([&] { parse(body); }),
             contains("is read and written at indices that may repeat"));
}

/// A sum of multiples of the program, a loop's index and a column, under a mask.
struct Affine {
  int per_program, per_step, per_column, start, end;

  [[nodiscard]] std::string text() const {
    const std::string within = fmt::format("{} * j + {} * c + {}", per_step, per_column, start);
    return fmt::format("flat[{} * i + {} where {} < {}]", per_program, within, within, end);
  }

  /// The programs that reach each element.
  [[nodiscard]] std::map<int, std::set<int>> programs() const {
    std::map<int, std::set<int>> result;
    for (int i = 0; i < 3 * 2 * 4; ++i) {
      const int within = per_step * (i / 4 % 2) + per_column * (i % 4) + start;
      if (within < end) result[per_program * (i / 8) + within].insert(i / 8);
    }
    return result;
  }
};

TEST_CASE("no random pair of accesses is accepted if listing its elements shows a race") {
  std::mt19937 random(1);
  const auto from = [&](int least, int most) {
    return least + static_cast<int>(random() % (most - least + 1));
  };
  int accepted = 0;
  for (int trial = 0; trial < 400; ++trial) {
    const Affine write{4 * from(-4, 4), from(-4, 4), from(1, 2), from(-6, 6), from(2, 20)};
    const Affine read{trial % 4 == 0 ? from(-16, 16) : write.per_program, from(-4, 4), from(-2, 2),
                      from(-6, 6), from(2, 20)};
    const std::string body =
        fmt::format("grid i in 3 {{ for j in 0..i32(2) {{ let c = column_index(4)\n{} = {} }} }}",
                    write.text(), fmt::format("row_sum({})", read.text()));
    try {
      parse(body);
    } catch (const CompileError&) {
      continue;
    }
    ++accepted;
    auto readers = read.programs();
    const auto races = [&](const auto& writers) {
      std::set<int> all = readers[writers.first];
      const bool is_read = !all.empty();
      all.insert(writers.second.begin(), writers.second.end());
      return is_read && all.size() > 1;
    };
    INFO(body);
    CHECK(std::ranges::none_of(write.programs(), races));
  }
  CHECK(accepted > 50);
}

TEST_CASE("the pairs of reads and writes that are checked have a limit") {
  std::string body = "grid i in m {";
  for (int j = 0; j < 129; ++j) body += fmt::format("x[i, {}] += 1\n", j);
  CHECK_THAT(message_of<CompileError>([&] { parse(body + "}"); }),
             contains("may have at most 16384 pairs of a read and a write of one tensor"));
}

TEST_CASE("the interpreter reports a race that 'distinct' has hidden") {
  const auto error_with = [](int first, int second) {
    const Call call{
        kernel_with("grid i in 2 { let at = distinct(ids[i]) + column_index(2)\n"
                    "x[0, at] = x[0, at + 2] }"),
        {{"ids", {DType::i32, {2}, {static_cast<double>(first), static_cast<double>(second)}}}},
        {{"x", Array::filled(DType::f32, {1, 8}, 0)}}};
    return message_of<Error>([&] { run(Runtime({.interpret = true}), call); });
  };
  CHECK_THAT(error_with(0, 2), contains("x[0, 2] is written by program 1 and read by program 0"));
  CHECK_THAT(error_with(2, 0), contains("x[0, 2] is written by program 0 and read by program 1"));
}

}  // namespace
}  // namespace kiln::test::in_place_test
