#include "tests/ir/fixture.hpp"

namespace kiln::test::lowering_errors_test {
namespace {

void check_statements(const std::vector<Mistake>& mistakes) {
  constexpr std::string_view opening =
      "kernel k<T: float>(x: inout f32[n], t: T[n], rate: f32, count: i32, flag: bool) {";
  constexpr std::string_view closing = R"(}
    fn twice(a: f32) -> (f32, f32) { return a, a })";
  for (const Mistake& mistake : mistakes) check_mistake(mistake, opening, closing);
}

TEST_CASE("a default that lengths cannot choose is refused with the reason") {
  const auto refused = [](const std::string& value, const std::string& problem) {
    check_mistake({"kernel k(x: f32[n], s: i64, const c: i64 = `" + value + "`) {}",
                   "a default must be a literal, or for a 'const' " + problem,
                   "such as: length <= 8, or: select(length <= 128, 128, i32(1024))"});
  };
  refused("s", "depend on dimensions alone");
  refused("select(s < n, 1, i64(2))", "depend on dimensions alone");
  refused("n", "choose among 32 values or fewer");
  refused("min(n, 4)", "choose among 32 values or fewer");
  refused("i64(x[0])", "be arithmetic on dimensions, with 'select' in place of 'if'");
}

TEST_CASE("a wrong signature is refused at the parameter") {
  const std::vector<Mistake> mistakes{
      {"kernel k(const `x`: f32[n]) {}",
       "a tensor cannot be 'const'; a dimension can: [const size]"},
      {"kernel k(`x`: f32[n] = 0) {}", "a tensor has no default; mark it optional with '?'"},
      {"kernel k(`x`: f32[" + repeat("1,", 17) + "]) {}", "a tensor has too many axes"},
      {"kernel k(`x`: f32[*n, 2]) {}", "[*n] stands for the whole shape"},
      {"kernel k(`x`: inout f32) {}", "a scalar cannot be written; a 0-d tensor can: inout f32[]"},
      {"kernel k<T: int>(`x`: T) {}",
       "a scalar's type must be a dtype, so that the host's type is free"},
      {"kernel k(const `x`: each f32) {}", "a 'const' has one value for a whole list"},
      {"kernel k(`x`: f32? = 1) {}", "write either '?' or a default"},
      {"kernel k(x: f32[`1.5`]) {}",
       "expected the name of a dimension, or a whole number as the size"},
      {"kernel k(x: f32[*n], y: f32[*`m`]) {}", "a kernel has one [*n] dimension, and it is 'n'"},
      {"kernel k(x: f32[*n], y: f32[`n`]) {}", "'n' is written both with and without *"},
      {"kernel k(x: f32, y: f32 = `x`) {}", "a default must be a literal"},
      {"kernel k(`x`: f32[m, n?]) {}", "optional axes must come first"},
      {"kernel k(x: u8 = `256`) {}", "256 is out of the range of u8"},
      {"kernel k(x: f32[n], `y`: out f32[n | 1]) {}",
       "a tensor that is written cannot have an axis that repeats"},
      {"kernel k<`T`: int>() {}", "no tensor has type T"},
      {"kernel `k`(x: f32[n | 1]) {}",
       "dimension 'n' needs one axis without '| 1' to set its size"},
      {"kernel k<`f32`: int>() {}", "'f32' is already a type"},
      {"kernel k(x: f32, `x`: f32) {}", "'x' is already defined",
       "it was defined at test.kiln:2:10"},
      {"kernel k(x: `float`) {}", "unknown type 'float'",
       "a type is bool, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64, f8e4m3 or "
       "f8e5m2, or a variable declared as in <T: float>"},
      {"kernel k() {} kernel `k`() {}", "kernel 'k' is defined twice"},
      {"const A = 1 const `A` = 2", "'A' is defined twice"},
  };
  for (const Mistake& mistake : mistakes) check_mistake(mistake);
}

TEST_CASE("a wrong function or constant is refused, even if nothing calls the function") {
  const std::vector<Mistake> mistakes{
      {"fn f(a: f32) -> f32 { return `f(a)` }", "'f' calls itself; write a loop instead"},
      {"fn `f16`(a: f32) {}", "'f16' is the name of a type"},
      {"fn f(a: f32) -> i32 { return `a` }", "the result must be i32, but this is f32",
       "write i32(...) to convert it"},
      {"fn f(const `a`: f32) {}", "only a kernel's parameter can be 'const' or 'each'"},
      {"fn f(`a`: out f32) {}", "only a tensor can be written; return a new value instead"},
      {"fn f(`a`: f32? = 1) {}", "write either '?' or a default"},
      {"fn f(`a`: tensor[n]) {}", "a tensor with axes needs a dtype, as in f32[n]",
       "'tensor' takes any tensor"},
      {"fn f(`a`: f32[n | 1]) {}", "only a kernel's parameter can have an axis that repeats",
       "take it as 'tensor'"},
      {"fn f<`T`: int>(a: f32) {} kernel k() { f(1) }", "no parameter has type T"},
      {"const A = `A` + 1 kernel k() { let a = A }", "'A' is defined in terms of itself"},
      {"fn f(a: f32) {} fn f<T: int>(a: T) {} kernel k() { `f(true)` }", "'f' does not take (bool)",
       "there is f(f32) and f<T: int>(T)"},
  };
  for (const Mistake& mistake : mistakes) check_mistake(mistake);
}

TEST_CASE("a wrong name is refused, with the nearest right one") {
  check_statements({
      {"let a = `rat`", "unknown name 'rat'; did you mean 'rate'?"},
      {"let a = `sqtr(rate)`", "unknown function 'sqtr'; did you mean 'sqrt'?"},
      {"let a = `twice` + 1", "'twice' is not a value; call it, as in twice(x)"},
      {"let `f16` = 1", "'f16' is the name of a type"},
      {"let a = `rate[0]`", "'rate' is not a tensor"},
      {"let a = `x` + 1", "'x' is a tensor, where a value is needed",
       "read an element with x[...]"},
      {"if flag { let inner = 1 } let a = `inner`", "unknown name 'inner'"},
      {"let a = present(`n`)", "'present' takes the name of one of the kernel's parameters"},
  });
}

TEST_CASE("a wrong type is refused, and nothing is converted") {
  check_statements({
      {"let a = rate + `count`", "'+' needs one type, but got f32 and i32",
       "nothing is converted for you; write f32(...) around this, or cast the other"},
      {"let a = `sqrt(count)`", "'sqrt' takes f16, bf16, f32 or f64, but got i32"},
      {"let a = `not t[0]`", "'not' takes bool, but got T", "T may be f16, bf16, f32 or f64"},
      {"if `count` {}", "the condition must be bool, but this is i32",
       "write bool(...) to convert it"},
      {"x[0] = `t[0]`", "an element of 'x' must be f32, but this is T",
       "write f32(...) to convert it"},
      {"let a = x[`rate`]", "an index must be an integer, but this is f32"},
      {"each i in `rate` {}", "the count must be an integer, but this is f32"},
      {"for i in 0..`rate` {}", "'for' takes i8, i16, i32, i64, u8, u16, u32 or u64, but got f32"},
      {"let a = bitcast(`3`, rate)", "expected a type"},
      {"let a = `bitcast(u64, rate)`", "'bitcast' needs types of one size, but got f32 and u64"},
      {"var a if flag { a = count } else { `a` = rate }",
       "the branches give 'a' different types: i32 and f32",
       "the other branch is at test.kiln:2:17; write i32(...) to convert this value"},
  });
}

TEST_CASE("a literal must fit the type that it meets") {
  check_statements({
      {"if `1` {}", "expected a bool, but this is a number"},
      {"let a = count + `0.5`", "expected i32, but this is not an integer"},
      {"let a = count + `2147483648`", "2147483648 is out of the range of i32"},
      {"let a = t[0] * `1e5`", "100000 is out of the range of f16"},
      {"let a = rate * (`1 / 3`)", "1 / 3 is not a whole number", "write 1.0 / 3 for the fraction"},
      {"let a = rate * (`1 / 0`)", "1 / 0 is not a whole number", "write 1.0 / 0 for the fraction"},
      {"let a = `3 << 64`", "the result does not fit in 64 bits"},
  });
}

TEST_CASE("a wrong number of values is refused") {
  check_statements({
      {"let a = `min(rate)`", "'min' takes 2 arguments, but got 1"},
      {"let a = `f32(1, 2)`", "'f32' takes 1 argument, but got 2"},
      {"let a = `x[0, 0]`", "'x' takes 1 index, but got 2"},
      {"let a = `twice(rate)` + 1", "'twice' gives 2 values, where one is needed"},
      {"let a, b = `rate`", "expected 2 values, but got 1"},
      {"`sqrt(rate)`", "expected 0 values, but got 1"},
  });
}

TEST_CASE("only a variable or a writable element is assigned") {
  check_statements({
      {"`rate` = 1", "'rate' cannot be assigned", "a value that changes is declared with 'var'"},
      {"`x` = 1", "'x' cannot be assigned", "write an element with x[...] = value"},
      {"`t[0]` = 1", "'t' is read-only",
       "declare it 'inout', or 'out' if its old contents are never read"},
      {"x[0], `3` = 1, 2", "only a 'var' or a tensor's element can be assigned"},
      {"var a if flag { a = 1 } let b = `a`",
       "'a' has not been given a value on every path to here"},
      {"var `a` for i in 0..3 { a = i }", "'a' needs a value before the loop that assigns it"},
  });
}

TEST_CASE("a wrong call of a function is refused") {
  const std::string note = "there is twice(f32)";
  check_statements({
      {"let a, b = `twice(b = rate)`", "'twice' has no parameter 'b'", note},
      {"let a, b = `twice()`", "'twice' needs an argument 'a'", note},
      {"let a, b = `twice(rate, 1)`", "'twice' has too many arguments", note},
      {"let f = fn(a, b) => a let c = `f(1, a = 2)`", "'f' is given 'a' twice",
       "there is fn(a, b)"},
      {"let a = min(a = 1, `2`)", "an argument that follows a named one needs a name too"},
      {"let a = sqrt(x = `rate`)", "'sqrt' is built in, and takes no named arguments"},
      {"let a = `rate(1)`", "expected a function, but this is f32"},
      {"var f = `fn`(a) => a", "a 'var' cannot hold a function", "name it with 'let'"},
      {"var a = rate let f = fn() { `a` = 1 } f()", "'a' cannot be assigned",
       "a function keeps the values that it has captured; return the new one"},
      {"let f = fn(y: f32[m]?) => `y[0]` let a = f()", "the call gives no 'y', but it is used here",
       "guard it with 'if present(y)'"},
      {"let f = fn(y: out T[m]) {} f(`t`)", "'t' is read-only",
       "declare it 'inout', or 'out' if its old contents are never read"},
      {"let f = fn(y: f32[a, b]) {} `f(x)`", "'f' does not take (f32[1 axes])",
       "there is fn(f32[2 axes])"},
      {"for i in 0..4 by `0` {}", "a loop's step cannot be 0"},
  });
  CHECK_THAT(error_in("kernel k() { let f = fn(g) => g(g) let a = f(f) }"),
             contains("nested more than 256 levels deep"));
}

TEST_CASE("a wrong record is refused") {
  check_statements({
      {"let r = {rate, count} let a = `r.rat`",
       "this record has no field 'rat'; did you mean 'rate'?", "it has count, rate"},
      {"let a = `rate`.low", "expected a record, but this is f32"},
      {"let r = {rate, rate = `1`}", "the field 'rate' is given twice"},
      {"let r = {rate, `1 + 2`}", "a field needs a name", "write it as: {name = value}"},
      {"let a = `{rate}` + 1", "expected a value, but this is {rate}"},
      {"var r = {rate} r = `{count}`", "'r' must be {rate}, but this is {count}"},
      {"var r = {rate} r.rate = `count`", "the field 'rate' must be f32, but this is i32",
       "write f32(...) to convert it"},
      {"let r = {rate} `r`.rate = 1", "'r' cannot be assigned",
       "a value that changes is declared with 'var'"},
      {"var r = {t = `x`}", "'x' is a tensor, where a value is needed",
       "read an element with x[...]"},
  });
}

TEST_CASE("an untyped value takes one type, and only one that it fits") {
  const std::string note =
      "nothing is converted for you; write f32(...) around this, or cast the other";
  check_statements({
      {"let a = select(flag, 1, 2) let b, c = a + rate, a + `count`",
       "'+' needs one type, but got f32 and i32", note},
      {"let a = rate * (`select(flag, 1, 2) / 2`)", "'*' needs one type, but got f32 and i64",
       note},
      {"var k = 7 let a = k / 2 let b = rate * `k`", "'*' needs one type, but got f32 and i64",
       note},
      {"var c = 0 c += 1 let a = t[0] / `c`", "'/' needs one type, but got T and i64",
       "nothing is converted for you; write T(...) around this, or cast the other"},
      {"for j in 0..4 { let a, b = j - 1, u32(1) << `j` }",
       "'<<' needs one type, but got u32 and i64",
       "nothing is converted for you; write u32(...) around this, or cast the other"},
      {"for i in 0..4 { let a = rate * `i` }", "'*' needs one type, but got f32 and i64", note},
      {"for i in 0..`300` { let a = u8(1) + i }", "300 is out of the range of u8"},
      {"let a = count + select(flag, 1, `1 << 40`)", "1099511627776 is out of the range of i32"},
  });
}

TEST_CASE("a wrong stage, reduction or scratch tensor is refused") {
  check_statements({
      {"each i in n { `each` j in n {} }", "one stage cannot stand inside another", "use 'for'"},
      {"var a = 0 `each` i in n { a += i }",
       "every element would assign 'a', which is declared outside this 'each'",
       "combine the elements with 'reduce total = sum(value)'"},
      {"each i in n by `48` {}", "a block's size must be a literal power of two, at most 2048"},
      {"each i in n by `4096` {}", "a block's size must be a literal power of two, at most 2048"},
      {"each i in n by `count` {}", "a block's size must be a literal power of two, at most 2048"},
      {"each i in n { if flag { `reduce` a = sum(i) } }",
       "'reduce' must stand directly inside an 'each'",
       "to leave elements out, reduce select(keep, value, 0)"},
      {"each i in n { reduce a = `mean`(i) }", "expected 'sum', 'min', 'max', 'all' or 'any'"},
      {"each i in n { reduce a = all(`i`) }", "'all' takes bool, but got i64"},
      {"scratch `s`: f32[" + repeat("1,", 17) + "]", "a tensor has too many axes"},
      {"scratch `s`: f32[*n]", "[*n] must name the dimension that the kernel's [*n] tensors have"},
  });
  check_mistake({"kernel k<T: int>(x: T[*n]) { each i in n { reduce a = sum(`x[i]`) } }",
                 "a reduction spans a list's members, so its type cannot be a variable"});
}

}  // namespace
}  // namespace kiln::test::lowering_errors_test
