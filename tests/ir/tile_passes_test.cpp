#include "ir/passes/pipeline.hpp"
#include "tests/ir/fixture.hpp"

namespace kiln::test::tile_passes_test {
namespace {

using ir::Kernel;

Kernel shaped(const std::string& text) {
  const Kernel kernel = parse(text);
  return with_shapes(kernel, plain_call(kernel));
}

/// `lines` stand in a grid, after `rows`, `columns` and a tile `t` of 4 x 8.
Kernel in_grid(const std::string& lines, const std::string& preamble = "") {
  return shaped(fmt::format(R"(kernel k(x: f32[4, 8], y: out f32[4, 8], a: f32, n: i32) {{ {}
    grid p in 1 {{ let rows, columns = row_index(4), column_index(8) let t = x[rows, columns] {} }} }})",
                            preamble, lines));
}

/// What follows the load of `t`.
std::string rest_of(Kernel kernel) {
  const std::string text = body_of(tidy(std::move(kernel)));
  return text.substr(text.find('\n', text.find("let t = ")));
}

TEST_CASE("shapes follow from indices, through products and reductions") {
  CHECK(rest_of(in_grid("y[rows, columns] = row_max(dot(t, transpose(t))) + column_sum(t)")) ==
        R"(
    let v4 = transpose(t)  // 8 x 4
    let v5 = f32(0.0)
    let v6 = dot(t, v4, v5)  // 4 x 4
    let v7 = row_max(v6)  // 4 x 1
    let v8 = column_sum(t)  // 1 x 8
    let v9 = v7 + v8  // 4 x 8
    y[rows, columns] = v9
  })");
}

TEST_CASE("a scalar takes the shape that its loop or branch gives it") {
  CHECK(rest_of(in_grid(R"(var s = a for j in 0..n { if j > p { s += row_sum(t) } else { s = a } }
    y[rows, columns] = s)")) == R"(
    let v4 = i32(0)
    let v5 = broadcast(a, v2, v1)  // 4 x 1
    var s = v5
    for j in v4..n {
      let v6 = j > p
      var s1: f32
      if v6 {
        let v7 = row_sum(t)  // 4 x 1
        let s2 = s + v7  // 4 x 1
        s1 = s2
      } else {
        let v8 = broadcast(a, v2, v1)  // 4 x 1
        s1 = v8
      }
      s = s1
    }
    y[rows, columns] = s
  })");
}

TEST_CASE("a schedule is read from constants") {
  const Kernel kernel = shaped(R"(kernel k<T: float>(y: out T[]) {
    grid p in 1 schedule warps = 2 * 2, balanced = T == f32, overlap = false { y[] = 1 } })");
  const ir::Schedule& schedule = kernel.body.ops.back().schedule;
  CHECK(schedule.warps == 4);
  CHECK(schedule.stages == 2);
  CHECK(schedule.balanced);
  CHECK_FALSE(schedule.overlap);
}

TEST_CASE("a grid is left with one index, whose last axis runs fastest") {
  CHECK(body_of(tidy(flatten_grids(shaped(R"(kernel k(y: out i32[n, 3]) {
    grid i in n, j in 3 { y[i, j] = j } })")))) == R"(
  let v1 = i64(3)
  let v2 = i64(0)
  let v3 = max(n, v2)
  let v4 = i64(1073741825)
  let v5 = min(v3, v4)
  let v6 = min(v5, v4)
  let v7 = v6 * v1
  let v8 = min(v7, v4)
  let v9 = u32(3)
  let v10 = i64(1073741824)
  let v11 = v8 <= v10
  require v11, "a grid has more than 2^30 programs"
  grid program in v8 {
    let v12 = program % v9
    let j = i32(v12)
    let v13 = program / v9
    let i = i32(v13)
    y[i, j] = j
  })");
}

/// The same, with `d` a product of 4 x 4.
Kernel after_dot(const std::string& lines, const std::string& preamble = "") {
  return in_grid("let d, c = dot(t, transpose(t)), column_index(4) " + lines, preamble);
}

TEST_CASE("a positive factor of a product passes a mask and a maximum, and ends in one fma") {
  CHECK(rest_of(defer_scales(after_dot(R"(let s = select(c < n, d * a, -inf)
    y[rows, c] = fma(s, 2, row_max(s) * -2))",
                                       R"(require a > 0, "positive")"))) == R"(
    let v6 = transpose(t)  // 8 x 4
    let d = dot(t, v6, v1)  // 4 x 4
    let c = column_index(v4)  // 1 x 4
    let v7 = c < n  // 1 x 4
    let v8 = f32(-inf)
    let v9 = select(v7, d, v8)  // 4 x 4
    let v10 = row_max(v9)  // 4 x 1
    let v11 = v10 * a  // 4 x 1
    let v12 = f32(-2.0)
    let v13 = v11 * v12  // 4 x 1
    let v14 = f32(2.0)
    let v15 = a * v14
    let v16 = fma(v9, v15, v13)  // 4 x 4
    y[rows, c] = v16
  })");
}

TEST_CASE("a requirement whose parts double at each level is read once") {
  const Kernel kernel =
      after_dot("y[rows, c] = d * a + d",
                "var ok = a > 0 " + repeat("ok = ok and ok ", 64) + R"(require ok, "positive")");
  CHECK_THAT(rest_of(defer_scales(kernel)), contains("fma(d, a, d)"));
}

TEST_CASE("a factor stays where moving it could change more than rounding") {
  const auto [preamble, scaled] = GENERATE(table<std::string, std::string>({
      {"", "d * a"},
      {R"(require a >= 0, "may be 0")", "d * a"},
      {R"(require a > 0 or n > 0, "may be negative")", "d * a"},
      {"", "d * -2"},
      {"", "select(c < n, d * 2, 1)"},
  }));
  const Kernel kernel =
      after_dot("let s = " + scaled + " y[rows, c] = fma(s, 2, row_max(s))", preamble);
  CHECK(rest_of(defer_scales(kernel)) == rest_of(kernel));
}

TEST_CASE("no subtraction is fused, and nothing that does not come from a product") {
  const Kernel kernel = GENERATE(after_dot("y[rows, c] = (d * 3 - row_sum(t)) * 2"),
                                 in_grid("y[rows, columns] = t * 3 + row_max(t * 3)"));
  CHECK(rest_of(defer_scales(kernel)) == rest_of(kernel));
}

TEST_CASE("a mask is skipped where the range of its indices shows that it holds") {
  CHECK(rest_of(guard_masks(in_grid("y[rows, columns] = select(columns < n, t, a)"))) == R"(
    let v4 = columns < n  // 1 x 8
    let v5 = i64(7)
    let v6 = i64(n)
    let v7 = v5 < v6
    var v8: f32
    if v7 {
      v8 = t
    } else {
      let v9 = select(v4, t, a)  // 4 x 8
      v8 = v9
    }
    y[rows, columns] = v8
  })");
}

TEST_CASE("what only a mask needs is worked out only where the mask applies") {
  const auto in_else = [](const std::string& more) {
    const Kernel kernel =
        in_grid("let live = t * t > a; y[rows, columns] = select(n > 0 or live, t, a)" + more);
    const std::string text = rest_of(sink_into_branches(tidy(guard_masks(kernel))));
    return text.find("let live") > text.find("else");
  };
  CHECK(in_else(""));
  CHECK_FALSE(in_else(" + f32(live)"));
}

TEST_CASE("a mask that no range decides is left alone") {
  const Kernel kernel =
      in_grid("y[rows, columns] = " +
              GENERATE(as<std::string>{}, "select(t > a, t, a)", "select(columns != n, t, a)",
                       "select(columns * rows < n, t, a)", "select(columns < n and t > a, t, a)",
                       "f32(select(columns < n, i32(t), n))"));
  CHECK(rest_of(guard_masks(kernel)) == rest_of(kernel));
}

}  // namespace
}  // namespace kiln::test::tile_passes_test
