#include "tests/language/fixture.hpp"

namespace kiln::test::functions_test {
namespace {

TEST_CASE("an anonymous function captures tensors, scalars and the present value of a variable") {
  check_body(R"(var offset = f32(10)
                let read = fn(i) => x[n - 1 - i] + offset
                offset = 20
                each i in n { y[i] = read(i) + offset })",
             {34, 33, 32, 31});
}

TEST_CASE("functions are passed, returned and composed, the same one at several levels") {
  check_body(
      "let f = chain(chain(times(2), abs), chain(fn(x) => x - 9, square))"
      "each i in n { y[i] = f(-x[i]) + times(100)(1) }",
      {149, 125, 109, 101},
      R"(fn chain(first: fn, second: fn) => fn(v) => second(first(v))
                fn times(factor: f32) => fn(v) => v * factor
                fn square<T: float>(v: T) -> T => v * v)");
}

TEST_CASE("a value that has a function's name does not hide it") {
  check_body("let max = max(x[0], x[1]) y[0] = max(max, x[2])", {3});
}

TEST_CASE("arguments are named in any order, and a default sees earlier parameters") {
  check_body("y[0], y[1], y[2] = mix(1), mix(1, c = 7), mix(c = 1, b = 2, a = 3)", {125, 127, 321},
             "fn mix(a: f32, b: f32 = 2 * a, c: f32 = 5) => 100 * a + 10 * b + c");
}

TEST_CASE("an argument that is left out is absent, also where it is passed on") {
  check_body(
      "y[0], y[1], y[2], y[3] = outer(), outer(x), outer(f = fn(v) => -v), outer(x, sqrt, 4)",
      {1, 4, -1, 6},
      R"(fn inner(t: f32[n]?, f: fn?, extra: f32?) {
                  var v = f32(1)
                  if present(t) { v = t[n - 1] }
                  if not present(f) and not present(extra) {} else { v = f(v) }
                  return v + extra
                }
                fn outer(t: tensor?, f: fn?, extra: f32?) => inner(t, f, extra))");
}

TEST_CASE("a function holds stages and scratch, and may be called twice") {
  check_body("scratch between: f32[n] normalize(x, between) normalize(between, y)",
             {0.25, 0.5, 0.75, 1},
             R"(fn normalize<T: f32 | f64>(from: T[size], to: out T[size]) {
                  scratch copy: T[size]
                  each i in size { copy[i] = from[i] reduce top = max(f32(from[i])) }
                  each i in size { to[i] = copy[i] / T(top) }
                })");
}

TEST_CASE("sizes that a function names alike must agree in the call") {
  const Backend backend(Backend::Kind::cpu);
  const Kernel kernel = backend.runtime().parse(R"(
      fn copy(from: f32[const size], to: out f32[size]) {
        grid i in 1 { to[column_index(size)] = from[column_index(size)] }
      }
      kernel k(x: f32[n], y: out f32[m]) { copy(x, y) })");
  const Memory x = backend.upload(std::vector{1.0F, 2.0F, 3.0F});
  const Memory y = backend.zeros<float>(3);
  CHECK_THAT(
      message_of<ArgumentError>([&] { kernel({x.tensor(DType::f32), y.tensor(DType::f32, {2})}); }),
      contains("'copy' needs size 3 along axis 0 of 'y', but it has 2"));
  kernel({x.tensor(DType::f32), y.tensor(DType::f32)});
  CHECK(y.download<float>() == std::vector{1.0F, 2.0F, 3.0F});
}

TEST_CASE("sizes are checked first, so a function may be called in a grid or after a store") {
  const std::string functions =
      "const FOUR = 4 fn last(t: f32[FOUR], other: f32[FOUR]) => t[FOUR - 1]";
  check_body("y[0] = last(x, x) y[1] = last(x, y) grid i in 2 { y[2 + i] = last(x, x) }",
             {4, 4, 4, 4}, functions);
  CHECK_THAT(message_of<ArgumentError>([&] { check_body("y[0] = last(x, y)", {0}, functions); }),
             contains("'last' needs size 4 along axis 0 of 'y', but it has 1"));
}

TEST_CASE("a kernel can tell an axis whose stride is 0") {
  for (const Backend& backend : Backend::all()) {
    const Memory x = backend.zeros<float>(6);
    const Memory y = backend.zeros<float>(2);
    backend.runtime().parse(R"(kernel k(x: f32[m, n], y: out f32[2]) {
      y[0], y[1] = f32(is_expanded(x, 0)), f32(is_expanded(x, 1)) })")(
        {x.tensor(DType::f32, {2, 3}).with_strides({0, 1}), y.tensor(DType::f32)});
    CHECK(y.download<float>() == std::vector{1.0F, 0.0F});
  }
}

TEST_CASE("a record passes through loops and branches, whole or a field at a time") {
  check_body(
      R"(var state = {count = 0, sums = {odd = 0, even = 0}}
                for i in 0..n {
                  if i % 2 == 0 { state.sums.even += x[i] } else { state = add_odd(state, x[i]) }
                }
                y[0], y[1], y[2] = state.sums.even, state.sums.odd, f32(state.count))",
      {4, 6, 2},
      "fn add_odd(s, v) => {sums = {s.sums.even, odd = s.sums.odd + v}, count = s.count + 1}");
}

TEST_CASE("a record holds tensors and functions, and says which fields it has") {
  check_body(R"(let r = {from = x, to = y, f = fn(v) => 2 * v}
                each i in n {
                  if present(r.g) { r.to[i] = r.g(0) } else { r.to[i] = r.f(r.from[i]) }
                })",
             {2, 4, 6, 8});
}

}  // namespace
}  // namespace kiln::test::functions_test
