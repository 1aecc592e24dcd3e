// Each operation on tiles, against the interpreter. The inputs are small whole numbers, so that
// every order of summing gives the same result.
#include <fmt/format.h>

#include <cmath>

#include "codegen/target.hpp"
#include "tests/support/catch.hpp"
#include "tests/tiles/harness.hpp"

namespace kiln::test::operations_test {
namespace {

using Kind = Backend::Kind;

struct Snippet {
  std::string name;
  /// One of two programs. `r` and `c` index its tile of `y`, and `d` and `e` the same from 0.
  std::string body;
  int rows = 64, columns = 64;
  DType dtype = DType::f16;
  Layout layout = Layout::dense;
  std::string schedule;
};

Case case_of(const Snippet& s) {
  const Call call{
      fmt::format("kernel f<T: f16 | bf16 | f32>(a: T[n, m], b: T[n, m], picks: i32[n],\n"
                  "    y: inout f32[n, m], zero: i32) {{ grid p in 2 {3} {{\n"
                  "  let d, e, c = row_index({0}), column_index({1}), column_index({1})\n"
                  "  let r = p * {0} + d\n  {2}\n}} }}",
                  s.rows, s.columns, s.body, s.schedule),
      {{"a", Array::integers(s.dtype, {120, 72}, -2, 2, 1).in(s.layout)},
       {"b", Array::integers(s.dtype, {120, 72}, -2, 2, 2).in(s.layout)},
       {"picks", Array::integers(DType::i32, {120}, -5, 125, 3)}},
      {{"y", Array::integers(DType::f32, {120, 72}, 100, 200, 4).in(s.layout)}},
      {{"zero", 0}}};
  return {fmt::format("{} {} {}x{}", s.name, name_of(s.dtype), s.rows, s.columns), [call](Kind) {
            const Array expected = run(Runtime({.interpret = true}), call).at("y");
            if (expected.values == call.outputs.at("y").values) throw Error("it writes nothing");
            return Problem{
                call, [=](const Arrays& got) { return mismatch(got.at("y"), expected.values); }};
          }};
}

int failures_of(const std::vector<Snippet>& snippets) {
  std::vector<Case> cases;
  for (const Snippet& snippet : snippets) cases.push_back(case_of(snippet));
  return failures_in(cases);
}

/// Each at a round size, and at an odd one in an awkward layout.
int failures_at_two_sizes(std::vector<Snippet> snippets) {
  for (std::size_t i = 0, count = snippets.size(); i < count; ++i) {
    snippets.push_back({snippets[i].name, snippets[i].body, 19, 37, DType::f32,
                        i % 2 == 0 ? Layout::misaligned : Layout::transposed});
  }
  return failures_of(snippets);
}

TEST_CASE("tiles are read and written under masks, at edges and by gathering", "[memcheck]") {
  CHECK(failures_at_two_sizes({
            {"over the edges", "y[r, c + 40] = f32(a[r - 3, c - 8]) + f32(b[r + 90, c + 48])"},
            {"masks", "y[r, c where (r + c) % 3 != 0] = f32(a[r, c where r < 2 * c])"},
            {"gathered rows", "y[r, c] = f32(a[picks[r], c])"},
            {"gathered columns", "y[r, c] = f32(a[r, picks[c]]) + f32(b[picks[r + c], 71 - c])"},
            {"a mask from data", "y[r, c where b[r, c] > 0] = f32(a[r, c where picks[r] > 60])"},
            {"a row and a column", "y[r, c] = f32(a[p, c]) * 8 + f32(b[r, p]) + f32(a[3, 4])"},
            {"down the columns", "y[r, c] = f32(a[c, d]) + 8 * f32(b[c + 70, r])"},
            {"a repeated value", "y[r, c] = f32(a[r, 1])"},
            {"a value read before its element is written",
             "let old = y[r, c]; y[r, c] = 1; y[r, c] = old * 2"},
            {"atomic_add", "atomic_add(y[picks[r] % 7, c / 2], f32(a[r, c]))"},
            {"atomic_add of a scalar", "atomic_add(y[0, 0], f32(p + 1))"},
        }) == 0);
}

TEST_CASE("atomic updates by computed indices count once each, whether or not they all collide") {
  // The first program's indices agree, and the second's do not.
  const std::string cell = "y[p + 3, max(c - 70 + p * r, 2)";
  CHECK(failures_at_two_sizes({
            {"a sum", "atomic_add(" + cell + "], f32(a[r, c]))"},
            {"both ends of a clamp", "atomic_add(y[p, clamp(r - c, 0, 9)], f32(a[r, c]))"},
            {"a count", "atomic_add(" + cell + "], 1)"},
            {"a value for each row", "atomic_add(" + cell + "], f32(a[r, 1]))"},
            {"a maximum", "atomic_max(" + cell + "], 300 + f32(a[r, c]) * f32(c))"},
            {"a minimum", "atomic_min(y[9, (r + c) / 130], f32(a[r, c]) * f32(r))"},
            {"a mask that hides the others",
             "atomic_add(y[(r + c) / 70, c / 99 where r + c < 70], f32(a[r, c]) + 1)"},
            {"a mask that hides all", "atomic_add(y[0, (r + c) / 999 where c < p], 1)"},
            {"outside the tensor", "atomic_add(y[(r + c) / 999 - p, 5], f32(a[r, c]) + 1)"},
            {"after a dot",
             "atomic_add(" + cell + "], dot(a[r, column_index(32)], b[row_index(32), c]))"},
        }) == 0);
}

TEST_CASE("a column is read and written in any layout", "[memcheck]") {
  std::vector<Case> cases;
  for (const Layout layout : {Layout::dense, Layout::sliced, Layout::interleaved}) {
    const Call call{
        "kernel f(x: f32[b, n, 1], y: inout f32[b, n, 1], z: out f32[b, n, n]) { grid p in b {\n"
        "  let r, c = row_index(64), column_index(64)\n"
        "  z[p, r, c] = x[p, c - 3, 0] + 10 * x[p, r, c] + 100 * x[p, (r + c) / 2, 0] + x[c, r, "
        "0]\n"
        "  y[p, c, 0] = x[p, c, 0] } }",
        {{"x", Array::integers(DType::f32, {3, 64, 1}, 1, 9, 1).in(layout)}},
        {{"y", Array::filled(DType::f32, {3, 64, 1}, 0).in(layout)},
         {"z", Array::filled(DType::f32, {3, 64, 64}, 0)}}};
    const Array z = run(Runtime({.interpret = true}), call).at("z");
    const auto judge = [=](const Arrays& got) {
      return mismatch(got.at("z"), z.values) + mismatch(got.at("y"), call.inputs.at("x").values);
    };
    cases.push_back({fmt::format("layout {}", static_cast<int>(layout)),
                     [=](Kind) { return Problem{call, judge}; }});
  }
  CHECK(failures_in(cases) == 0);
}

TEST_CASE("tiles are reduced, transposed and broadcast") {
  CHECK(failures_at_two_sizes({
            {"row reductions",
             "let x = f32(a[r, c]) * f32(c + r + 1) - 500\n"
             "y[r, c] = row_sum(x) + 3 * row_max(x) + 7 * row_min(-x)"},
            {"column reductions",
             "let x = f32(a[r, c]) * f32(c + r + 1) - 500\n"
             "y[r, c] = column_sum(x) + 3 * column_max(x) + 7 * column_min(-x)"},
            {"reductions of integers",
             "let x = i32(a[r, c]) * r\n"
             "y[r, c] = f32(i64(row_max(x) + column_min(x)) + row_sum(i64(x)))"},
            {"reductions to a scalar",
             "let x = f32(a[r, c])\n"
             "y[r, c] = column_sum(row_sum(x)) + row_max(column_sum(x)) + x"},
            {"a NaN in a maximum",
             "let x = select(r == c + 9, nan, f32(a[r, c]))\n"
             "y[r, c] = select(c < 20, row_max(x), column_min(x))"},
            {"a computed transpose",
             "let x = f32(a[transpose(c), transpose(r)]) * 2 + f32(transpose(r))\n"
             "y[r, c] = transpose(x) + f32(b[r, c])"},
            {"a transposed reduction",
             "y[r, c] = transpose(row_sum(f32(a[transpose(c), transpose(r)]))) + f32(r)"},
            {"a transposed mask",
             "y[r, c] = select(transpose(a[transpose(c), transpose(r)] > 0), f32(c), -1)"},
            {"broadcast", "y[r, 0] = row_sum(broadcast(f32(a[p, 0]) + 3, 1, 24)) + f32(r)"},
        }) == 0);
}

TEST_CASE("loops and branches carry tiles") {
  CHECK(failures_at_two_sizes({
            {"a loop that never runs",
             "var x = f32(a[r, c]); for j in 0..zero { x += f32(b[r + j, c]) }; y[r, c] = x"},
            {"nested loops",
             "var x = f32(0)\n"
             "for i in 0..3 + p { var z = x; for j in 0..i { z += f32(a[r + j, c]) }; x += z }\n"
             "y[r, c] = x"},
            {"variables that change places",
             "var x, z, w = f32(a[r, c]), f32(b[r, c]), f32(r)\n"
             "for j in 0..3 + p { x, z, w = z, x + z, w + row_max(x) }\n"
             "y[r, c] = x * 100 + z + w"},
            {"an old value used after the new one is made",
             "var x, z = f32(a[r, c]), f32(0)\n"
             "for j in 0..3 + p { let next = x + row_sum(x); z += column_sum(x); x = next }\n"
             "y[r, c] = x - z"},
            {"a first value that outlives its loop",
             "let first = f32(a[r, c]) + 1; var x = first\n"
             "for j in 0..2 + p { x = x * 2 + first }; y[r, c] = x - first"},
            {"a branch",
             "let first = f32(a[r, c]); var x = first\n"
             "if p == zero { x = x * 3 + f32(b[r, c]) }; y[r, c] = x * 10 + first"},
            {"an if on a tile",
             "var x, z = f32(a[r, c]), f32(1)\n"
             "if x > 0 { x, z = x * 2, 5; if p == zero { z = 7 } } else if r < 3 { x = -z }\n"
             "y[r, c] = x * 10 + z"},
            {"an if on a tile in a loop",
             "var x, z = f32(0), f32(b[r, c])\n"
             "for j in 0..3 + p { if x < 2 { z += 1 }; x += f32(a[r + j, 0]) }; y[r, c] = x - z"},
            {"small and large angles", "y[r, c] = sin(f32(a[r, c]) * f32(i64(1) << i64(c)))"},
            {"a carried index",
             "var at, x = r, f32(0); for j in 0..3 { x += f32(a[at, c]); at = picks[at] }\n"
             "y[r, c] = x"},
            {"a guarded mask", "y[r, c] = select(c < r + 2, f32(a[r, c]), -7)"},
        }) == 0);
}

TEST_CASE("dot takes operands from memory, from arithmetic and transposed") {
  const std::vector<Snippet> forms{
      {"dot", "y[r, c] = dot(a[r, e], b[d, c])"},
      {"a transposed right operand", "y[r, c] = dot(a[r, e], transpose(b[d + 60, e]), f32(r))"},
      {"a transposed left operand", "y[r, c] = dot(transpose(a[r, e]), b[r, c])"},
      {"a computed right operand", "y[r, c] = dot(a[r, e], b[d, c] * 2 + a[d, c])"},
      {"gathered operands", "y[r, c] = dot(a[picks[r], e], b[picks[d], c])"},
      {"two dots in a loop",
       "let q = a[r, e]; var x = f32(0)\n"
       "for j in 0..3 + p {\n"
       "  let s = dot(q, transpose(b[j * 16 + d, e]))\n"
       "  x = dot(T(clamp(s, -3, 3)), a[j * 16 + d, c], x * 2)\n"
       "}\ny[r, c] = x"},
      {"a dot in a loop that never runs",
       "var x = f32(5); for j in 0..zero + p { x = dot(a[r, e], b[d + j, c], x) }; y[r, c] = x"},
      {"a dot in nested loops",
       "var x = f32(0)\n"
       "for i in zero..3 { for j in 0..i + p { x = dot(a[r + i, e], b[d + j, c], x) } }\n"
       "y[r, c] = x"},
      {"a dot under a branch",
       "var x = f32(1)\n"
       "for j in zero..4 { if (j + p) % 2 == 0 { x = dot(a[r + j, e], b[d, c], x) } }\n"
       "y[r, c] = x"},
      {"a dot of its own last result",
       "var x = f32(a[r, c]); for j in 0..2 { x = dot(T(clamp(x, -2, 2)), b[d, c], x) }\n"
       "y[r, c] = x"},
      {"operands gathered in runs",
       "let from = picks[p * 4 + d / 16] + d % 16\n"
       "y[r, c] = dot(a[from, e], b[picks[d / 8] + d % 8, c])"},
      {"gathered runs that turn out to be adjacent",
       "y[r, c] = dot(a[r, e], b[picks[d / 16] * (p + zero) + d / 16 * 16 + d % 16, c])"},
      {"a computed operand of two dots",
       "let x = T(f32(a[r, e]) + 1)\n"
       "y[r, c] = dot(transpose(x), b[d, c], dot(x, a[d, c]))"},
      {"a row read in a loop of dots",
       "var x = f32(0)\n"
       "for j in zero..6 + p { x += dot(a[r, e], b[d + j, c]) * f32(picks[j * 20 + c - 3] % 4) }\n"
       "y[r, c] = x"},
      {"atomic_add of dots, over each edge",
       "for j in zero..3 {\n"
       "  atomic_add(y[r + (j - 1) * 21, c + (1 - j) * 16], dot(a[r, e], b[d + j, c]))\n}"},
      {"atomic_add of a dot, to rows gathered in runs",
       "atomic_add(y[picks[p * 4 + d / 16] + d % 16, c], dot(a[r, e], b[d, c]))"},
      {"atomic_add of a dot, under a mask",
       "atomic_add(y[d, c where r % 3 != 0], dot(a[r, e], b[d, c]))"},
      {"reductions of a dot",
       "let x = dot(a[r, e], b[d, c]); y[r, c] = column_sum(x) + row_min(x) + transpose(x)"}};
  std::vector<Snippet> snippets;
  for (const Snippet& form : forms) {
    snippets.push_back(form);
    snippets.push_back({form.name, form.body, 48, 48, DType::f32});
  }
  snippets.push_back({forms[0].name, forms[0].body, 16, 16, DType::bf16, Layout::misaligned});
  snippets.push_back({forms[1].name, forms[1].body, 32, 32, DType::bf16, Layout::transposed});
  // Only AMX treats bf16 apart from f16. At 48, its blocks and its depth are both ragged.
  if (codegen::Target::host_cpu().has_amx()) {
    for (const Snippet& form : forms)
      snippets.push_back({form.name, form.body, 48, 48, DType::bf16});
  }
  CHECK(failures_of(snippets) == 0);
}

TEST_CASE("the idioms of an online softmax keep their meaning") {
  const auto loop = [](const std::string& first, const std::string& step) {
    return "let q = a[r, e]; var top, total, x = f32(-9), f32(" + first +
           "), f32(0)\n"
           "for j in zero..3 + p {\n"
           "  var s = dot(q, transpose(b[j * 16 + d, e])) * 2\n" +
           step +
           "\n  x = dot(T(clamp(s, -3, 3)), a[j * 16 + d, c], x)\n"
           "}\ny[r, c] = x + top * 1000 + total";
  };
  CHECK(failures_of({
            {"a maximum that seldom moves",
             loop("0",
                  "let high = row_max(s); let moves = high > top + 20\n"
                  "let gain = select(moves, f32(-1), 1)\n"
                  "top = select(moves, high, top)\n"
                  "total = fma(total, gain, row_sum(s))")},
            {"a total that starts at 5, and one that the loop reads",
             loop("5", "total += row_sum(s); top += row_sum(s * s); s += top")},
            {"a maximum beside a dot that nothing uses",
             "let x = a[row_index(16), column_index(16)]; let unused = dot(x, x)\n"
             "let high = row_max(f32(a[r, c]) * f32(c % 50))\n"
             "y[r, c] = select(high > 90, high, 0)",
             2, 1024},
            {"masks of columns",
             loop("0",
                  "let at = j * 64 + c\n"
                  "s = select(at <= r + 50 and (r - 9 < at or at < 7) and r != 3, s, 1)\n"
                  "s = select(c >= 2147483647 - r or (j + 33554430) * 64 + c > -r, s, -s)")},
        }) == 0);
}

TEST_CASE("sixteen warps share a dot") {
  CHECK(failures_of({{.name = "four groups",
                      .body = "var x = f32(0); let q = a[r, e]\n"
                              "for j in zero..3 {\n"
                              "  let s = dot(q, transpose(b[j * 16 + row_index(64), e]))\n"
                              "  x = dot(T(clamp(s, -3, 3)), a[j * 16 + row_index(64), c], x)\n"
                              "}\ny[r, c] = x",
                      .rows = 256,
                      .schedule = "schedule warps = 16"}}) == 0);
}

TEST_CASE("a left operand from before a loop outlasts another in the loop") {
  std::vector<Snippet> snippets;
  for (const std::string left : {"a[r, e]", "a[r, e] * 2"}) {
    for (const std::string schedule : {"overlap = false", "overlap = true", "stages = 1"}) {
      snippets.push_back({.name = fmt::format("{} with {}", left, schedule),
                          .body = "let q = " + left +
                                  "; var x = f32(0)\n"
                                  "for j in zero..3 {\n"
                                  "  let s = dot(q, transpose(b[j * 16 + d, e]))\n"
                                  "  x = dot(T(clamp(s, -3, 3)), a[j * 16 + d, c], x)\n"
                                  "}\ny[r, c] = x",
                          .schedule = "schedule left_in_registers = true, " + schedule});
    }
  }
  snippets.push_back({.name = "a wider one",
                      .body = R"(let q = a[r, column_index(64)]; var x = f32(0)
                          for j in zero..2 {
                            let s = dot(q, transpose(b[j * 16 + row_index(128), column_index(64)]))
                            x = dot(T(clamp(s, -3, 3)), a[j * 16 + row_index(128), c], x)
                          }
                          y[r, c] = x)",
                      .schedule = "schedule left_in_registers = true, stages = 1"});
  CHECK(failures_of(snippets) == 0);
}

TEST_CASE("the widest sums are added atomically") {
  const std::string body =
      "let x = dot(a[r, column_index(64)], b[row_index(64), c])\n"
      "atomic_add(y[r, c], x); atomic_add(y[r - 130, c], x * 2)";
  CHECK(failures_of({{"two sums", body, 128, 256}, {"two sums", body, 192, 208}}) == 0);
}

TEST_CASE("a load is not fetched ahead of a slice or a dot of scalars that it depends on") {
  const auto loop = [](const std::string& steering) {
    return fmt::format(R"(var acc = f32(0)
      for k in 0..4 {{
        let x, depth = f32(k + 1 + zero), k * 16 + row_index(16)
        acc += dot(a[r, k * 16 + column_index(16)], b[depth, c where {} > 2])
      }}
      y[r, c] = acc)",
                       steering);
  };
  CHECK(failures_of({{"a slice", loop("x[zero, 0]")}, {"a dot", loop("dot(x, x)")}}) == 0);
}

TEST_CASE("the last dot of a loop may take a tile whose place the same iteration works out") {
  const std::string body = R"(var acc, top = f32(0), f32(0)
    for k in 0..3 + zero {
      let s = dot(a[r, c], b[k * 16 + d, c])
      top = max(top, row_max(s))
      let weights = T(i32(s - top) % 5)
      let place = abs(i32(row_sum(column_sum(f32(b[k + d, c]))))) % 2
      acc = dot(weights, b[place * 32 + d, c], acc)
    }
    y[r, c] = acc)";
  CHECK(failures_of({{"a reduced index", body}}) == 0);
}

TEST_CASE("dot takes any sizes") {
  std::vector<Snippet> snippets;
  for (const auto& [rows, depth, columns] : {std::array{1, 1, 1},
                                             {1, 7, 1},
                                             {5, 7, 1},
                                             {1, 70, 33},
                                             {7, 1, 3},
                                             {29, 13, 70},
                                             {8, 64, 64},
                                             {64, 24, 8}}) {
    snippets.push_back(
        {fmt::format("a depth of {}", depth),
         fmt::format("y[r, c] = dot(a[r, column_index({0})], b[row_index({0}), c], 1)", depth),
         rows, columns});
  }
  CHECK(failures_of(snippets) == 0);
}

TEST_CASE("a loop that an if on its index guards runs the same iterations") {
  std::vector<Snippet> snippets;
  for (const std::string condition :
       {"j < 3 * p - 1", "3 * j + 2 >= p * 7 and j * 5 <= 41 + zero", "9 - 2 * j > p + zero",
        "j % 4 == 0 and j > p", "j % 3 == 0 and picks[j + 3] > 40", "j * j < 20 + p"}) {
    for (const std::string first : {"-3", "1"}) {
      snippets.push_back({fmt::format("{} from {}", condition, first),
                          fmt::format("var x = f32(1); for j in {}..13 + p {{\n"
                                      "  if {} {{ x = x * 2 + f32(a[r, c + j]) + f32(j) }} }}\n"
                                      "y[r, c] = x",
                                      first, condition),
                          4, 8});
    }
  }
  CHECK(failures_of(snippets) == 0);
}

TEST_CASE("indices that wrap round, fall below zero or are clamped keep their meaning") {
  CHECK(failures_of({
            {"an i32 that wraps within the tile",
             "let at = 2147483640 + zero + c; y[r, c] = f32(a[r, i64(at) + 2147483648]) + 1"},
            {"a u32 that wraps", "y[r, c] = dot(a[u32(r) - 8, u32(e) - 8], b[u32(d / 8) - 1, c])"},
            {"a quotient below zero",
             "y[r, c] = dot(a[(r - 20) / 8 + 3, e], b[(d - 20) % 16 + 15, (c - 24) % 16 + 16])"},
            {"columns that wrap in vectors", "y[r, c] = dot(a[r, (e + 40) % i32(m)], b[d, c])"},
            {"a remainder by zero", "y[r, c] = f32(a[r % zero, c % (zero * 8)])"},
            {"one page of rows", "y[r, c] = dot(a[picks[r / 64] + r % 64, e], b[d, c])"},
            {"a clamp that only hides rows", "y[r, c] = dot(a[r % i32(n), e], b[d, c])"},
            {"a clamp that shows",
             "y[r, c] = column_sum(f32(a[r % i32(n), c])) + f32(b[min(r, i32(n) - 2), c])"},
            {"masks at and near the bounds",
             "y[r, c where r < i32(n) - 1] = f32(a[r, c + 9 where c + 9 < i32(m)]) +\n"
             "    select(r + 1 < i32(n), f32(b[r, c]), 0)"},
            {"masks that are added",
             "let s = dot(a[r, e], b[d, c])\n"
             "y[r, c] = (s - select(abs(r - c) > 9, f32(3), 0)) * f32(c < max(r, 5))"},
            {"an offset that only sometimes advances",
             "var at, x = zero * 8, f32(0)\n"
             "for j in 0..4 + p { x -= dot(a[r, at + e], b[d, c]); if j != 1 { at += 8 } }\n"
             "y[r, c] = x"},
        }) == 0);
}

struct Approximation {
  const char* name;
  double (*exact)(double);
  double from, to;
  /// What a GPU's instruction may add to an error of two units in the last place.
  double absolute_on_gpu, relative_on_gpu;
};

Problem approximation_problem(const Approximation& f, int width, Kind kind) {
  Array x{DType::f32, {}, {-HUGE_VAL, HUGE_VAL, NAN, 0, 1, -1, 1e-20F, 1e30F, -1e30F}};
  for (int i = 0; i < 4000; ++i) {
    const double even = f.from + (f.to - f.from) * i / 4000;
    x.values.push_back(rounded(even, DType::f32));
    x.values.push_back(rounded(1 + even / f.to, DType::f32));
  }
  x.shape = {std::ssize(x.values)};
  std::vector<double> expected;
  for (const double value : x.values) expected.push_back(f.exact(value));
  const bool is_gpu = kind == Kind::gpu;
  return {{fmt::format("kernel f(x: f32[n], y: out f32[n]) {{ grid p in ceil_div(n, {0}) {{\n"
                       "  let i = p * {0} + column_index({0}); y[i] = {1}(x[i]) }} }}",
                       width, f.name),
           {{"x", x}},
           {{"y", Array::filled(DType::f32, x.shape, 7)}}},
          [=](const Arrays& got) {
            return mismatch(got.at("y"), expected, is_gpu ? f.absolute_on_gpu : 0,
                            0x1p-22 + (is_gpu ? f.relative_on_gpu : 0));
          }};
}

TEST_CASE("the fast functions are good to two units in the last place, and exact at their limits") {
  std::vector<Case> cases;
  for (const Approximation& f :
       {Approximation{"fast_exp2", [](double x) { return std::exp2(x); }, -125, 127.9, 0, 0},
        Approximation{"fast_log2", [](double x) { return std::log2(x); }, -1, 300, 0x1p-22, 0},
        Approximation{"fast_tanh", [](double x) { return std::tanh(x); }, -10, 10, 0, 0x1p-11}}) {
    for (const int width : {1, 128}) {
      cases.push_back({fmt::format("{} by {}", f.name, width),
                       [=](Kind kind) { return approximation_problem(f, width, kind); }});
    }
  }
  CHECK(failures_in(cases) == 0);
}

}  // namespace
}  // namespace kiln::test::operations_test
