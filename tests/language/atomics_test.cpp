#include <algorithm>
#include <cmath>
#include <numeric>

#include "ir/scalar.hpp"
#include "tests/language/examples.hpp"

namespace kiln::test::atomics_test {
namespace {

constexpr int count = 150, bins = 7;

Call scatter(DType dtype, bool in_grid) {
  const std::string stage = in_grid ? "grid p in 4 { let i = p * 40 + row_index(5) * 8 + "
                                      "column_index(8) let at = select(i < i32(n), ids[i], -1)"
                                    : "each i in n { let at = ids[i]";
  return {
      "kernel k<T: number>(x: T[n], ids: i32[n], low: out T[m], high: out T[m], sum: out T[m]) {" +
          stage +
          " atomic_min(low[at], x[i]) atomic_max(high[at], x[i]) atomic_add(sum[at], x[i]) } }",
      // No sum leaves the integers that bf16 holds. The last bin gets nothing.
      {{"x", Array::integers(dtype, {count}, ir::is_signed(dtype) || ir::is_float(dtype) ? -3 : 1,
                             3, 1)},
       {"ids", Array::integers(DType::i32, {count}, 0, bins - 2, 2)}},
      {{"low", Array::filled(dtype, {bins}, 1)},
       {"high", Array::filled(dtype, {bins}, 1)},
       {"sum", Array::filled(dtype, {bins}, 1)}}};
}

TEST_CASE("atomic updates of every type start from their identity in an out tensor") {
  std::map<std::string, Problem> problems;
  // The sums of 8-bit floats would round, and so depend on their order.
  for (const DType dtype : (ir::integers | ir::floats).members()) {
    for (const bool in_grid : {false, true}) {
      const Call call = scatter(dtype, in_grid);
      const bool is_float = ir::is_float(dtype);
      Values low(bins, is_float ? HUGE_VAL : static_cast<double>(ir::highest(dtype)));
      Values high(bins, is_float ? -HUGE_VAL : static_cast<double>(ir::lowest(dtype)));
      Values sum(bins);
      for (int i = 0; i < count; ++i) {
        const auto at = static_cast<int>(call.inputs.at("ids").values[i]);
        const double x = call.inputs.at("x").values[i];
        low[at] = std::min(low[at], x);
        high[at] = std::max(high[at], x);
        sum[at] += x;
      }
      problems[fmt::format("{} in {}", name_of(dtype), in_grid ? "a grid" : "an each")] = {
          call, expecting({{"low", low}, {"high", high}, {"sum", sum}})};
    }
  }
  check_everywhere(problems, 3);
}

TEST_CASE("an atomic minimum or maximum keeps a NaN, and takes -0 for less than 0") {
  const double nan = std::nan("");
  std::map<std::string, Problem> problems;
  for (const DType dtype : ir::floats.members()) {
    const Array old{dtype, {6}, {nan, 1, 0.0, -0.0, -2, -nan}};
    const Call call{R"(kernel k<T: float>(x: T[n], low: inout T[n], high: inout T[n]) {
                         each i in n { atomic_min(low[i], x[i]) atomic_max(high[i], x[i]) }
                         each i in n { low[i], high[i] = 1 / low[i], 1 / high[i] } })",
                    {{"x", {dtype, {6}, {1, -nan, -0.0, 0.0, -4, 1}}}},
                    {{"low", old}, {"high", old}}};
    problems[std::string(name_of(dtype))] = {
        call, expecting({{"low", {nan, nan, -HUGE_VAL, -HUGE_VAL, -0.25, nan}},
                         {"high", {nan, nan, HUGE_VAL, HUGE_VAL, -0.5, nan}}})};
  }
  check_everywhere(problems);
}

TEST_CASE("the old values of a counter give each worker a place of its own") {
  constexpr int size = 5000;
  Array x = Array::filled(DType::i32, {size}, 0);
  std::iota(x.values.begin(), x.values.end(), 0);
  Values kept(size - size / 2, 0);
  for (int i = 1; i < size; i += 2) kept.push_back(i);
  const auto judge = [kept](Arrays got) {
    std::ranges::sort(got.at("y").values);
    return expecting({{"y", kept}, {"count", {size / 2.0}}})(got);
  };
  std::map<std::string, Problem> problems;
  for (const std::string stage :
       {"each i in n { if x[i] % 2 == 1 { let at = atomic_add(count[0], 1) y[at] = x[i] } }",
        "grid p in 20 { let v = x[p * 250 + row_index(10) * 25 + column_index(25)]\n"
        "  y[atomic_add(count[0 where v % 2 == 1], 1) where v % 2 == 1] = v }",
        "grid p in 10 { let c = column_index(250)\n"
        "  y[atomic_add(count[0], 250) + c] = x[p * 500 + 2 * c + 1] }"}) {
    problems[stage] = {{"kernel k(x: i32[n], y: inout i32[n], count: out i32[1]) {" + stage + "}",
                        {{"x", x}},
                        {{"y", Array::filled(DType::i32, {size}, 0)},
                         {"count", Array::filled(DType::i32, {1}, 9)}}},
                       judge,
                       "y"};
  }
  check_everywhere(problems);
}

/// Every thread needs the old values of a row, a column and a scalar, which steers a load.
Call old_values_beside_a_dot() {
  return {R"(kernel k(a: f16[128, 64], rows: inout f32[128], columns: inout f16[64],
                      both: inout i8[128, 64], next: inout u64[2], y: out f32[128, 64]) {
               grid p in 2 {
                 let r, c = p * 64 + row_index(64), column_index(64)
                 let from = i32(atomic_min(next[p], 5))
                 var x = dot(a[r, c], a[from + row_index(64), c])
                 x += atomic_max(rows[r], row_max(x)) + f32(atomic_add(columns[c where p == 0], 1))
                 y[r, c] = x + f32(atomic_max(both[r, c where c != 3], i8(x > 0)))
               } })",
          {{"a", Array::integers(DType::f16, {128, 64}, -2, 2, 1)}},
          {{"rows", Array::integers(DType::f32, {128}, 0, 60, 2)},
           {"columns", Array::integers(DType::f16, {64}, 1, 9, 3)},
           {"both", Array::integers(DType::i8, {128, 64}, -9, 9, 4)},
           {"next", {DType::u64, {2}, {64, 3}}},
           {"y", Array::filled(DType::f32, {128, 64}, 0)}}};
}

TEST_CASE("a grid sees old values of any shape, and 0 where nothing is updated") {
  const Call call = old_values_beside_a_dot();
  const Values& a = call.inputs.at("a").values;
  const auto old = [&](const char* name, int at) { return call.outputs.at(name).values[at]; };
  Values y;
  Values rows = call.outputs.at("rows").values;
  for (int r = 0; r < 128; ++r) {
    const auto from = static_cast<int>(old("next", r / 64));
    for (int c = 0; c < 64; ++c) {
      double x = 0;
      for (int k = 0; k < 64; ++k) x += a[r * 64 + k] * a[(from + k) * 64 + c];
      rows[r] = std::max(rows[r], x);
      y.push_back(x + old("rows", r) + (r < 64 ? old("columns", c) : 0) +
                  (c != 3 ? old("both", r * 64 + c) : 0));
    }
  }
  check_everywhere({{"dot", {call, expecting({{"y", y}, {"rows", rows}, {"next", {5, 3}}})}}});
}

TEST_CASE("atomic updates compile for GPUs, to an instruction where there is one") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  CHECK_THAT(compiled_for("sm_90a", old_values_beside_a_dot()),
             contains("atom.add.noftz.f16") && contains(".min.u64") && contains(".cas.b32"));
  CHECK_THAT(compiled_for("sm_90a", scatter(DType::bf16, true)), contains("atom.add.noftz.bf16"));
  CHECK_THAT(compiled_for("sm_75", scatter(DType::bf16, false)), contains(".cas.b32"));
  CHECK_THAT(compiled_for("sm_86", scatter(DType::i64, false)), contains(".max.s64"));
  CHECK_THAT(compiled_for("sm_86", scatter(DType::f64, true)), contains(".cas.b64"));
}

TEST_CASE("atomic updates print as text that parses back") {
  check_prints_as_itself(R"(kernel k(a: inout u32[n], b: inout f16[n], y: out u32[n]) {
    each i in n { y[i] = atomic_max(a[i / 2], 3) atomic_min(b[0], 1) } })");
}

TEST_CASE("atomic updates that would not commute, or have no one start, are refused") {
  CHECK_THAT(error_of("each i in n { atomic_max(y[0], x[i]) atomic_add(y[1], 1) }"),
             contains("'y' is updated by 'atomic_max' and also used otherwise in one stage"));
  CHECK_THAT(error_of("each i in n { atomic_max(y[0], 1) } each i in n { atomic_min(y[1], 1) }"),
             contains("'atomic_min' needs it to start from another value"));
  CHECK_THAT(
      error_of("scratch s: i64[] each i in n { let at = atomic_add(s[], 1) + i y[at] += 1 }"),
      contains("'y' is read and written at indices that may repeat"));
  CHECK_THAT(error_of("atomic_min(y[0], 1)"), contains("'atomic_min' needs a stage"));
  CHECK_THAT(error_of("each i in n { atomic_or(y[0], 1) }"), contains("unknown function"));
}

}  // namespace
}  // namespace kiln::test::atomics_test
