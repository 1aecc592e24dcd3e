#include "tests/ir/fixture.hpp"

namespace kiln::test::derivative_errors_test {
namespace {

void check_derived(const std::vector<Mistake>& mistakes) {
  for (const Mistake& mistake : mistakes) {
    check_mistake(mistake, "kernel k(x: f32[n], w: f32[], ids: i64[n], y: out f32[n]) {",
                  R"(} kernel g = derivative(k)
      fn map(x: f32[n], y: out f32[n], f: fn) { each i in n { y[i] = f(x[i]) } }
      derivative map(x: f32[n], y: f32[n], f: fn, grad_y: f32[n], grad_x: out f32[n]) {
        each i in n { grad_x[i] = grad_y[i] * derivative(f, x[i]) }
      })");
  }
}

const std::string overwrite =
    "this may overwrite an element of 'y', so its gradient cannot be told";
const std::string repeats =
    "add to it with 'atomic_add'; or, if no index repeats, say so with 'distinct(index)'";

TEST_CASE("a gradient that would be dropped is an error at its line") {
  const std::string lost =
      "'y' changes with something that this function's declared derivative gives no gradient";
  check_derived({
      {"each i in n { y[i] = `bitcast(f32, bitcast(u32, x[i]) + 1)` }",
       "a float that is made from another's bits has no derivative",
       "declare the derivative of the function round it, or stop the gradient with detach(x)"},
      {"scratch s: u32[n] each i in n { `s[i]` = bitcast(u32, x[i]) } each i in n { y[i] = "
       "f32(s[i]) }",
       "'s' gets a float's bits here and is read later, which loses the gradient",
       "stop the gradient with detach(x)"},
      {"`map(x, y, fn(v) => v * w[])`", lost, "pass that through detach(x)"},
      {"let gain = w[] `map(x, y, fn(v) => v * gain)`", lost, "pass that through detach(x)"},
      {"`map(x, y, fn(v) => v * x[0])`", lost, "pass that through detach(x)"},
      {"each i in n { atomic_max(`y[0]`, x[i]) }",
       "an atomic minimum or maximum of floats has no derivative",
       "if nothing changes with it, as with a softmax's shift, pass the value through detach(x)"},
      {"scratch s: f32[] each i in n { y[i] = atomic_add(`s[]`, x[i]) }",
       "an atomic's old value cannot be worked out again"},
  });
}

TEST_CASE("a gradient that would be counted twice, or be made from new contents, is an error") {
  check_derived({
      {"each i in n { `y[ids[i]]` = x[i] }", overwrite, repeats},
      {"each i in n { for j in 0..2 { `y[i]` = x[j] } }", overwrite, repeats},
      {"grid i in n { `y[i + column_index(2)]` = x[i] }", overwrite, repeats},
      {"each i in n { y[i] = x[i] } `y[0]` = w[]", overwrite,
       "it is also written at test.kiln:2:15"},
      {"scratch s: f32[n, 3, 5] each i in n { `s[i / 15, i % 15 / 5, i % 4]` = x[i] }",
       "this may overwrite an element of 's', so its gradient cannot be told", repeats},
      {"each i in n { `y[i]` += x[i] }",
       "'y' is written here, so its derivative cannot read what was read at test.kiln:2:15",
       "keep the value in a variable, or write it to other scratch"},
  });
}

TEST_CASE("stores that are provably apart, and what is detached, are accepted") {
  for (const std::string body : {
           "each i in n { y[2 * i], y[2 * i + 1] = x[i], -x[i] }",
           "each i in n { if x[i] > 0 { y[i] = x[i] } else { y[i] = 0 } }",
           "each i in n { y[distinct(ids[i])] = x[i] }",
           "y[0], y[1] = x[1], x[0]",
           "scratch s: f32[n, n, n] each i in n { s[i / (n * n), i / n % n, i % n] = x[i] }",
           "scratch s: f32[n, 3, 5] each i in n { s[i / 15, i % 15 / 5, i % 5] = x[i] }",
           "each i in n { atomic_max(y[ids[i]], detach(x[i])) }",
           "var sum = f32(0) for i in 0..n { sum += x[i] y[i] = sum }",
           "grid i in n, j in 4 { if j == 0 { y[i] = x[i] } }",
           "each i in n { y[i] = bitcast(f32, bitcast(u32, detach(x[i])) + 1) }",
       }) {
    INFO(body);
    const auto kernels =
        ir::parse_text({"test.kiln", "kernel k(x: f32[n], ids: i64[n], y: out f32[n]) {" + body +
                                         "} kernel g = derivative(k)"},
                       kernels::module_text);
    CHECK(print_signature(kernels.at(1)) ==
          "g(x: f32[n], ids: i64[n], grad_x: out f32[n]?, grad_y: f32[n], const deterministic: "
          "bool = false)");
  }
}

TEST_CASE("a wrong derived kernel or declaration is refused") {
  const std::vector<Mistake> mistakes{
      {"kernel k(`x`: inout f32[]) {} kernel g = derivative(k)",
       "'x' is 'inout', so its old contents are gone when its gradient is needed",
       "write the result to an 'out' tensor"},
      {"kernel k<T: number>(`x`: T[]) {} kernel g = derivative(k)",
       "'x' may hold floats or not, but only floats have gradients"},
      {"kernel k(x: f32[], `grad_x`: f32) {} kernel g = derivative(k)",
       "the derivative needs the name 'grad_x'"},
      {"kernel g = derivative(`k`)", "unknown kernel 'k'"},
      {"kernel g = derivative(`g`)", "a derived kernel has no derivative of its own"},
      {"derivative `exp`(x: f32) => 1",
       "this file has no function 'exp' whose parameters have these names"},
      {"fn f(a: f32, b: f32) => a derivative `f`(a: f32, b: f32) => 1 "
       "kernel k(x: f32) { let d = derivative(f, x, x) }",
       "this derivative must give 2, one for each float parameter, but gives 1"},
      {"fn f(a: f32) => {a} derivative `f`(a: f32) => 1 "
       "kernel k(x: f32) { let d = derivative(fn(v) => f(v).a, x) }",
       "a function with a declared derivative takes numbers and gives one, or else has no result"},
      {"fn f(y: out f32[]) { y[] = 1 } derivative f(y: f32[], `grad_y`: out f32[]) {} "
       "kernel k(y: out f32[]) { f(y) } kernel g = derivative(k)",
       "'grad_y' must be 'out' if the function only reads that tensor, and not if it writes it"},
      {"fn f(x: f32[]) {} derivative f(x: f32[], `grad_x`: out f32[]) {} "
       "kernel k(x: f32[]) { f(x) } kernel g = derivative(k)",
       "this derivative never writes 'grad_x'"},
      {"kernel k(x: i32) { let d = derivative(abs, `x`) }",
       "'derivative' takes f16, bf16, f32 or f64, but got i32"},
      {"kernel k(x: f32) { grid i in 1 { let d = derivative(fn(v) => `row_sum(v)`, x) } }",
       "'derivative' works element by element, but 'row_sum' mixes elements"},
      {"kernel k(x: f32) { `backpropagate(abs, x, x)` }",
       "'backpropagate' needs a function's declared derivative",
       "put it under 'if wants_gradient(...)', which is false anywhere else"},
  };
  for (const Mistake& mistake : mistakes) check_mistake(mistake);
}

}  // namespace
}  // namespace kiln::test::derivative_errors_test
