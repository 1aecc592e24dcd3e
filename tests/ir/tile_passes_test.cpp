#include <functional>

#include "ir/passes/pipeline.hpp"
#include "kiln/detail/internal_error.hpp"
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
  CHECK(schedule.stages == 0);
  CHECK(schedule.balanced == true);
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

Kernel guarded(const std::string& lines, int sm = 0) {
  const Kernel kernel = in_grid(lines);
  ir::Specialization call = plain_call(kernel);
  call.sm = sm;
  call.has_wgmma = sm == 90;
  return guard_masks(kernel, call);
}

TEST_CASE("a mask is skipped where the range of its indices shows that it holds") {
  CHECK(rest_of(guarded("y[rows, columns] = select(columns < n, t, a)")) == R"(
    let v4 = columns < n  // 1 x 8
    let v5 = i32(7)
    let v6 = v5 < n
    var v7: f32
    if v6 {
      v7 = t
    } else {
      let v8 = select(v4, t, a)  // 4 x 8
      v7 = v8
    }
    y[rows, columns] = v7
  })");
}

TEST_CASE("on a GPU, a mask that moves along the columns becomes a limit for each row") {
  CHECK_THAT(rest_of(guarded("y[rows, columns] = select(columns <= rows, t, a)", 90)),
             contains("columns_below(v4, rows)"));
}

TEST_CASE("with wgmma, so does one that chooses between scalars, if it is of indices alone") {
  const auto has_limit = [](const std::string& mask, int sm) {
    const std::string store = "y[rows, columns] = max(t, select(" + mask + ", 1, a))";
    return rest_of(guarded(store, sm)).find("columns_below") != std::string::npos;
  };
  CHECK(has_limit("rows - columns <= n or columns < n", 90));
  CHECK_FALSE(has_limit("rows - columns <= n or t < a", 90));
  CHECK_FALSE(has_limit("rows - columns <= n", 80));
}

TEST_CASE("what only a mask needs is worked out only where the mask applies") {
  const auto in_else = [](const std::string& more) {
    const Kernel kernel =
        guarded("let live = t * t > a; y[rows, columns] = select(n > 0 or live, t, a)" + more);
    const std::string text = rest_of(sink_into_branches(tidy(kernel)));
    return text.find("let live") > text.find("else");
  };
  CHECK(in_else(""));
  CHECK_FALSE(in_else(" + f32(live)"));
}

TEST_CASE("a mask that no range decides is left alone") {
  const std::string store =
      "y[rows, columns] = " +
      GENERATE(as<std::string>{}, "select(t > a, t, a)", "select(columns != n, t, a)",
               "select(columns * rows < n, t, a)", "f32(select(columns < n, i32(t), n))");
  CHECK(rest_of(guarded(store)) == rest_of(in_grid(store)));
}

TEST_CASE("atomic updates are combined only where many of them may have one address") {
  const auto is_combined = [](const std::string& update) {
    const Kernel kernel = tidy(in_grid("let r, c = row_index(32), column_index(32) " + update));
    const Kernel combined = combine_atomics(kernel, plain_call(kernel));
    verify_shapes(combined);
    return body_of(combined) != body_of(kernel);
  };
  CHECK(is_combined("atomic_add(y[0, clamp(r - c, 0, n)], x[r, c])"));
  CHECK(is_combined("atomic_max(y[r / n, c / n], x[r, c])"));
  CHECK_FALSE(is_combined("atomic_add(y[r / n, c], x[r, c])"));
  CHECK_FALSE(is_combined("atomic_add(y[0, r - c], x[r, c])"));
  CHECK_FALSE(is_combined("atomic_add(y[0, clamp(rows - columns, 0, n)], t)"));
  CHECK_FALSE(is_combined(
      "let old = atomic_add(y[r / n, c / n], x[r, c]) print \"{}\", row_sum(column_sum(old))"));
}

TEST_CASE("a reduction that a loop does not change is worked out before it") {
  const std::string text = rest_of(hoist_reductions(in_grid(R"(var s = t
    for j in 0..n { s += row_max(t * t) + row_sum(s) } y[rows, columns] = s)")));
  CHECK(text.find("row_max") < text.find("for j"));
  CHECK(text.find("row_sum") > text.find("for j"));
}

TEST_CASE("scratch that a grid uses is no dead code before indexing is lowered") {
  const Kernel kernel = in_grid("s[rows] = row_sum(t)", "scratch s: f32[n * 2]");
  CHECK_THAT(body_of(tidy(kernel)), contains("scratch s"));
}

TEST_CASE("the verifier refuses a dot, an access or a shape that a pass has broken") {
  using ir::Op, ir::Opcode;
  const auto error_after = [](Opcode code, const std::function<void(Kernel&, Op&)>& damage) {
    Kernel kernel = in_grid(R"(var s = dot(t, transpose(t))
      for j in 0..n { s = s * s } y[rows, columns] = row_sum(s))");
    verify_shapes(kernel);
    walk(kernel.body, [&](Op& op) {
      if (op.code == code) damage(kernel, op);
    });
    return message_of<detail::InternalError>([&] {
      verify(kernel);
      verify_shapes(kernel);
    });
  };
  const auto widen = [](Kernel& kernel, const Op& op) {
    kernel.values[op.result()].shape = {4, 5};
  };
  CHECK_THAT(error_after(Opcode::row_sum, widen), contains("'row_sum' gives the wrong shape"));
  CHECK_THAT(error_after(Opcode::loop, widen), contains("'for' changes the shape of a value"));
  CHECK_THAT(error_after(Opcode::dot,
                         [](Kernel& kernel, Op& op) {
                           op.operands[1] = op.operands[0];
                           kernel.values[op.result()].shape = {4, 8};
                         }),
             contains("'dot' has factors of different depths"));
  CHECK_THAT(error_after(Opcode::dot, [](Kernel&, Op& op) { op.operands.pop_back(); }),
             contains("'dot' has the wrong number of operands"));
  CHECK_THAT(error_after(Opcode::load, [](Kernel&, Op& op) { op.operands.pop_back(); }),
             contains("'load' needs one index for each axis"));
  CHECK_THAT(error_after(Opcode::store, [](Kernel&, Op& op) { op.operands[2] = op.operands[0]; }),
             contains("'store' has another type than its tensor"));
}

}  // namespace
}  // namespace kiln::test::tile_passes_test
