#include "ir/passes/passes.hpp"

#include "ir/passes/pipeline.hpp"
#include "tests/ir/fixture.hpp"

namespace kiln::test::passes_test {
namespace {

using ir::Kernel;

Kernel indexed(const std::string& text) {
  const Kernel kernel = parse(text);
  return lower_indexing(kernel, plain_call(kernel));
}

TEST_CASE("specializing fixes types, constants and which arguments are present") {
  const Kernel kernel = parse(R"(kernel k<T: number>(x: out T[], y: T[]?, const width: i32) {
    if present(y) { x[] = y[] } else if T == i8 { x[] = T(width * 2) } })");
  ir::Specialization call = plain_call(kernel, DType::i8);
  call.arguments[1].is_present = false;
  call.arguments[2].constant = 21;
  CHECK(body_of(tidy(specialize(kernel, call))) == R"(
  let v1 = i8(42)
  x[] = v1)");
}

TEST_CASE("an absent tensor that is still used is an error at the use") {
  const Kernel kernel = parse("kernel k(x: out f32[], y: f32[]?) { x[] = y[] }");
  ir::Specialization call = plain_call(kernel);
  call.arguments[1].is_present = false;
  CHECK_THAT(message_of<CompileError>([&] { lower(kernel, call); }),
             contains("test.kiln:1:43: error: this call has no 'y', but the kernel uses it") &&
                 contains("note: guard it with 'if present(y)'"));
}

TEST_CASE("debugging goes, and requirements stay") {
  const Kernel kernel = parse(R"(kernel k(a: bool, b: bool) {
    require a, "a" require b, "b" assert a print "hello" })");
  ir::Specialization call = plain_call(kernel);
  call.arguments[1].on_device = true;
  CHECK(body_of(remove_dead_code(remove_debugging(specialize(kernel, call)))) == R"(
  let v1 = b[]
  let b1 = bool(v1)
  require a, "a"
  require b1, "b")");
}

TEST_CASE("a chosen index gets a stride and a bounds check") {
  CHECK(body_of(tidy(indexed("kernel k(x: out f32[n], at: i64, a: f32) { x[at] = a }"))) == R"(
  let v1 = u64(at)
  let v2 = u64(n)
  let v3 = v1 < v2
  let v4 = at * x_stride0
  write(x, v4, v3, a))");
}

TEST_CASE("16-bit arithmetic is done in f32, and rounded after each operation") {
  CHECK(body_of(simplify(
            widen_halves(parse("kernel k(x: out bf16[], a: bf16) { x[] = a * a + a }")))) == R"(
  let v1 = f32(a)
  let v2 = v1 * v1
  let v3 = bf16(v2)
  let v4 = f32(v3)
  let v5 = v4 + v1
  let v6 = bf16(v5)
  x[] = v6)");
}

TEST_CASE("integer identities and repeated expressions are removed") {
  CHECK(body_of(tidy(parse("kernel k(x: out i32[], a: i32) { x[] = (a * 1 + 0) * a - a * a }"))) ==
        R"(
  let v1 = a * a
  let v2 = v1 - v1
  x[] = v2)");
}

TEST_CASE("float arithmetic is neither dropped, contracted nor reordered") {
  const Kernel kernel = parse("kernel k(x: out f32[], a: f32) { x[] = (a * 1 + 0) + 2 + 3 }");
  CHECK(body_of(tidy(kernel)) == body_of(kernel));
}

TEST_CASE("a load is not merged across a store") {
  const Kernel kernel =
      parse("kernel k(x: inout f32[n], a: i64, b: i64) { x[b] = -x[a] x[a] = -x[a] }");
  CHECK(body_of(tidy(kernel)) == body_of(kernel));
}

TEST_CASE("uniform arithmetic leaves the stage, but a guarded loop stays behind its guard") {
  CHECK(body_of(hoist_uniform_values(parse(R"(kernel k(x: out i64[*n], a: i64) {
    each i in n { if i < a { var b = -a for j in a..n { b *= b } x[i] = b } } })"))) == R"(
  let b = -a
  each i in n {
    let v1 = i < a
    if v1 {
      var b1 = b
      for j in a..n {
        let b2 = b1 * b1
        b1 = b2
      }
      x[i] = b1
    }
  })");
}

TEST_CASE("a loop under a uniform guard leaves the stage, and is empty when the guard fails") {
  CHECK(body_of(hoist_uniform_values(parse(R"(kernel k(x: out i64[*n], a: i64, skips: bool) {
    each i in n { if skips { x[i] = a } else { var b = a for j in a..n { b *= b } x[i] = b } } })"))) ==
        R"(
  let v1 = select(skips, a, n)
  var b = a
  for j in a..v1 {
    let b1 = b * b
    b = b1
  }
  each i in n {
    if skips {
      x[i] = a
    } else {
      x[i] = b
    }
  })");
}

TEST_CASE("streams are read first and written last, once each") {
  CHECK(body_of(tidy(group_streams(indexed(R"(kernel k(x: inout f32[*n], y: f32[*n]) {
    each i in n { x[i] = -x[i] x[i] += y[i] } })")))) == R"(
  each i in n {
    let v1 = stream_read(x)
    let v2 = stream_read(y)
    let v3 = -v1
    let v4 = v3 + v2
    stream_write(x, v4)
  })");
}

TEST_CASE("dead values, loops and scratch are removed") {
  CHECK(body_of(remove_dead_code(parse(R"(kernel k(x: inout f32[n], a: f32) {
    var b = a for j in 0..n { b *= x[j] }
    scratch unused: f32[n, 2]
    x[n] = a })"))) == R"(
  x[n] = a)");
}

TEST_CASE("scalar work gets a stage only where the host cannot do it") {
  const Kernel kernel = parse(R"(kernel k(x: inout f32[*n], a: f64) {
    each i in n { reduce total = sum(x[i] * f32(1 - a)) }
    each i in n { x[i] /= sqrt(total) } })");
  ir::Specialization call = plain_call(kernel);
  const auto numbers = [&] {
    std::vector<int> result;
    for (const ir::Stage& stage : lower(kernel, call).stages) result.push_back(stage.number);
    return result;
  };
  CHECK(numbers() == std::vector{1, 2, 3});
  call.arguments[1] = {.is_present = true, .on_device = true, .device_dtype = DType::f32};
  CHECK(numbers() == std::vector{0, 1, 2, 3});
}

TEST_CASE("the host gets the part that it needs of a branch that goes to the device") {
  const Kernel kernel = parse(R"(kernel k(x: inout i64[n], flag: bool) {
    let first = x[0]
    var start, count = n, n
    if flag { start, count = first * n, -n }
    require count != n, "no flag"
    each i in count { x[i] = start } })");
  CHECK(body_of(lower(kernel, plain_call(kernel)).kernel).ends_with(R"(
  var count: i64
  if flag {
    let count1 = -n
    count = count1
  } else {
    count = n
  }
  let v5 = count != n
  require v5, "no flag")"));
}

}  // namespace
}  // namespace kiln::test::passes_test
