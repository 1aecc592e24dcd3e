#include "tests/language/examples.hpp"
#include "tests/language/fixture.hpp"

namespace kiln::test::while_test {
namespace {

TEST_CASE("the host runs a while, for a value, a size and a check") {
  check_body(R"(var size = 1 while size < n + 1 { size *= 2 }
                var never = 5 while never < 0 { never -= 1 }
                require size == 8, "got {}", size
                each i in size / 4 { y[i] = f32(size + never + i) })",
             {13, 14, 0});
}

TEST_CASE("a while outside stages may read and write tensors") {
  check_body("var i, sum = 0, 0 while (sum < 4) and i < n { sum += x[i] y[i] = sum i += 1 }",
             {1, 3, 6, 0});
}

TEST_CASE("each element of a stage runs its own number of iterations") {
  std::vector<int> starts(2100);
  std::vector<int> steps(starts.size());
  for (int i = 0; i < std::ssize(starts); ++i) {
    for (int v = starts[i] = i + 1; v != 1; v = v % 2 == 0 ? v / 2 : 3 * v + 1) ++steps[i];
  }
  // An element past the end would start from 0, and never reach 1.
  check_gives(R"(kernel k(x: i32[*n], y: out i32[*n]) { each i in n {
                   var at = {v = x[i], steps = 0}
                   while at.v != 1 {
                     if at.v % 2 == 1 { at = {v = 3 * at.v + 1, steps = at.steps + 1} }
                     while (at.v % 2 == 0) { at = {v = at.v / 2, steps = at.steps + 1} }
                   }
                   y[i] = at.steps } })",
              DType::i32, starts, steps);
}

TEST_CASE("a block's reductions may stand in a while that all its elements run") {
  check_body(R"(each i in n by 2 { var v, left = x[i], n
                  while left > 2 { v += block_sum(v) left -= 1 } y[i] = v })",
             {13, 14, 31, 32});
  CHECK_THAT(
      error_of("each i in n by 2 { var v = x[i] while v < 9 { v = block_sum(v) } y[i] = v }"),
      contains("stands where only some elements arrive"));
}

TEST_CASE("a while does not run for a stage that is empty") {
  check_body("each i in n - 4 { var v = 0 while v < 9 { v += n - 4 } y[i] = f32(v) }", {0});
}

TEST_CASE("the word while is not reserved") {
  check_body(R"(var while, b = 1, 2 while += 1 while, b = b, while + 1 while = while + b
                while while < 8 { while *= 2 }
                y[0] = while)",
             {10});
  check_body("while(y, 3) while (y, 4) while (false) { }", {7},
             "fn while(t: tensor, v: f32) { t[0] += v }");
  check_body("scratch while: f32[1] while[0] = 2 y[0] = while[0]", {2});
}

TEST_CASE("a while prints as text that parses back") {
  check_prints_as_itself(R"(kernel k(x: inout f32[n]) { each i in n {
    var v = x[i] while v < 9 { v *= 2 while false { } } x[i] = v } })");
}

Call grid_of(const std::string& body) {
  return {
      "kernel k(a: f16[512, 64], ends: i32[4], next: out i32[], y: inout f32[256, 64]) {\n"
      "grid p in 4 { let d, c = row_index(64), column_index(64) let r = p * 64 + d\n" +
          body + "} }",
      {{"a", Array::integers(DType::f16, {512, 64}, -2, 2, 1)},
       {"ends", {DType::i32, {4}, {3, 0, 5, 1}}}},
      {{"next", Array::filled(DType::i32, {}, 0)}, {"y", Array::filled(DType::f32, {256, 64}, 0)}}};
}

TEST_CASE("a while in a grid does what the counted loop does") {
  const std::string product = "dot(a[r, c], a[j * 64 + d, c])";
  const std::map<std::string, std::string> twins{
      {"var j, at = i32(0), d var x = f32(1)\n"
       "while j < ends[p] { x += f32(a[at, c]) + row_sum(f32(a[at, c])) at += 64 j += 1 }\n"
       "y[r, c] = x + f32(j + at)",
       "var x = f32(1) for j in 0..ends[p] { let t = f32(a[j * 64 + d, c]) x += t + row_sum(t) }\n"
       "y[r, c] = x + f32(65 * ends[p] + d)"},
      {"var j, x = i32(0), f32(0) while j < ends[p] { x += " + product + " j += 1 } y[r, c] = x",
       "var x = f32(0) for j in 0..ends[p] { x += " + product + " } y[r, c] = x"},
      {"var j, x = i32(0), f32(0) while j < 8 and column_max(row_max(x)) < f32(70 * p) { x += " +
           product + " j += 1 } y[r, c] = x + f32(j)",
       "var count, x = f32(0), f32(0) for j in 0..8 { if column_max(row_max(x)) < f32(70 * p) {\n"
       "x += " +
           product + " count += 1 } } y[r, c] = x + count"},
      {"var j = atomic_add(next[], 1) while j < 7 {\n"
       "atomic_add(y[j % 4 * 64 + d, c], dot(a[d, c], a[j * 64 + d, c])) j = atomic_add(next[], 1) "
       "}",
       "for j in p..7 by 4 { y[r, c] += dot(a[d, c], a[j * 64 + d, c]) }"}};
  std::map<std::string, Problem> problems;
  for (const auto& [body, counted] : twins) {
    problems[body] = {
        grid_of(body),
        expecting({{"y", run(reference_runtime(), grid_of(counted)).at("y").values}})};
  }
  check_everywhere(problems);
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  CHECK_THAT(compiled_for("sm_90a", problems.begin()->second.call), contains("wgmma"));
}

TEST_CASE("the condition of a while is a scalar bool") {
  CHECK_THAT(error_of("while 1 { }"), contains("expected a bool"));
  CHECK_THAT(error_of("grid p in 1 { var t = x[column_index(4)] while t < 9 { t += 1 } }"),
             contains("'while' needs a scalar, but got a tile of 1 x 4"));
  CHECK_THAT(error_of("while n > 9 { each i in n { y[i] = 1 } }"),
             contains("a stage can stand only"));
}

}  // namespace
}  // namespace kiln::test::while_test
