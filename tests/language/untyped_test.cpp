#include <cstdint>

#include "tests/language/fixture.hpp"

namespace kiln::test::untyped_test {
namespace {

TEST_CASE("a variable that starts as a literal takes the type that it meets") {
  check_body("var sum, half = 0, 1 for i in 0..n { sum += x[i] half *= 0.5 } y[0] = sum * half",
             {0.625});
  check_body("var a if x[0] > 5 { a = x[1] } else { a = 7 } y[0] = a", {7});
}

TEST_CASE("it has that type from the start") {
  // In f64 the two 1s would count.
  check_body("var sum = 0x1p24 sum += 1 sum += 1 y[0] = sum - 0x1p24", {0});
  check_body("var sum = 0x1p24 sum += 1 sum += 1 y[0] = f32(sum - 0x1p24)", {2});
}

TEST_CASE("arithmetic on literals alone takes a type, also through a generic function") {
  check_body("each i in n { y[i] = x[i] * clamp(select(x[i] > 2, 10, 1), 2, 5) + sqrt(4) }",
             {4, 6, 17, 22});
  check_body("y[0] = narrow(select(n > 2, 3, 4))", {3}, "fn narrow(a: i8) => f32(a)");
}

TEST_CASE("an overload that fits a value as it is comes before one that would change its type") {
  check_body("var a = 3 y[0] = f(a, 0.5)", {2},
             "fn f<T: number>(a: T, b: T) => f32(1) fn f(a: i64, b: f64) => f32(2)");
  check_body("var a = 3 y[0] = clamp(a, 0, 2.5) + exp(select(n > 9, 1, 0))", {3.5});
}

TEST_CASE("a loop's index meets a tile's indices, whether its bounds are literals or sizes") {
  for (const std::string end : {"2", "n / 2"}) {
    check_body("grid p in 1 { for j in 0.." + end +
                   "{ let c = j * 2 + column_index(2) y[c] = select(c > p, x[c], 0) } }",
               {0, 2, 3, 4});
  }
}

TEST_CASE("a loop's i64 index is never narrowed") {
  check_gives<std::int64_t>(
      "kernel k(x: i64[n], y: out i64[m]) { for j in x[0]..x[0] + 1 { y[0] = j + i32(1) } }",
      DType::i64, {std::int64_t{1} << 40}, {(std::int64_t{1} << 40) + 1});
}

TEST_CASE("a loop takes steps of either sign, and none of 0") {
  const std::string text = R"(kernel k(x: i32[n], y: out i32[m]) {
    each i in m {
      var digits = i32(0)
      for j in x[3 * i]..x[3 * i + 1] by x[3 * i + 2] { digits = 10 * digits + abs(j) % 10 }
      y[i] = digits
    }
  })";
  constexpr std::int32_t most = 2147483647;
  check_gives<std::int32_t>(
      text, DType::i32, {1, 8, 3, 1, 7, 3, 9, 2, -3, 2, 9, -1, 5, 5, 2, 1, 9, 0, -most, most, most},
      {147, 14, 963, 0, 0, 0, 70});
  check_body("var at = 0 for j in n - 1..-1 by -2 { y[at] = x[j] at += 1 }", {4, 2});
  check_body("grid p in 1 { for j in 0..n by 2 { y[j + column_index(2)] = x[j] } }", {1, 1, 3, 3});
}

}  // namespace
}  // namespace kiln::test::untyped_test
