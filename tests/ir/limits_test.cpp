#include "ir/dependence.hpp"
#include "ir/passes/pipeline.hpp"
#include "tests/ir/fixture.hpp"

namespace kiln::test::limits_test {
namespace {

std::string kernel_with(const std::string& body) {
  return "kernel k(x: inout f32[], flag: bool) { " + body + " }";
}

/// g0 to g`last`, each of which is `body` with its predecessor's name in place of {0}.
std::string tower(int last, std::string_view body) {
  std::string text = "fn g0(a: f32) -> f32 { return a + 1 }\n";
  for (int i = 1; i <= last; ++i) {
    text += fmt::format("fn g{}(a: f32) -> f32 {{ return {} }}\n", i,
                        fmt::format(fmt::runtime(body), fmt::format("g{}", i - 1)));
  }
  return text;
}

TEST_CASE("deep text is refused before it exhausts the stack") {
  constexpr std::size_t depth = 20'000;
  for (const std::string& body : {
           "x[] = " + repeat("(", depth),
           "x[] = " + repeat("-", depth) + "1",
           "x[] = 1" + repeat(" + x[]", depth),
           "x[] = " + repeat("abs(", depth),
           "x[] = " + repeat("x[", depth),
           "if " + repeat("not ", depth),
           "x[] = a" + repeat(".b", depth),
           "x[] = f" + repeat("(1)", depth),
           "x[] = " + repeat("{a = ", depth),
           "x[] = " + repeat("fn() => ", depth),
           repeat("if flag { ", depth),
           repeat("for i in 0..2 { ", depth),
           repeat("if flag {} else ", depth) + "{}",
       }) {
    INFO(body.substr(0, 40));
    const std::string message = error_in(kernel_with(body));
    CHECK_THAT(message, contains("error: this is nested more than 128 levels deep"));
    CHECK(message.size() < 1000);
  }
}

TEST_CASE("text just inside the nesting limit goes through every pass") {
  for (const std::string& body : {
           "x[] = x[]" + repeat(" + x[]", 120),
           repeat("if x[] > 0 { ", 120) + "x[] = 0" + repeat(" }", 120),
           repeat("if x[] > 0 { x[] = 1 } else ", 120) + "{}",
       }) {
    const ir::Kernel kernel = parse(kernel_with(body));
    CHECK(lower(kernel, plain_call(kernel)).stages.size() == 1);
  }
}

TEST_CASE("calls that double at each level are refused before they are expanded") {
  CHECK_THAT(error_in(tower(60, "{0}(a) + {0}(a)")),
             contains("with its calls inlined, the file has more than 800000 expressions"));
}

TEST_CASE("a file may call the largest functions as often as in release 0.1") {
  const std::string calls = repeat("v = sin(v) ", 800);
  CHECK(parse("kernel k<T: f32 | f64>(x: inout T[]) { var v = x[] " + calls + "x[] = v }").name ==
        "k");
}

TEST_CASE("finding a type inside a function costs only that call again") {
  const std::string calls = repeat("x[] = f(x[]) ", 400);
  CHECK(parse("fn f(v: f32) { var a = 0 a += sin(v) return a }" + kernel_with(calls)).name == "k");
}

TEST_CASE("constants that double at each level are refused too") {
  std::string text = "const c0 = 0.5\n";
  for (int i = 1; i <= 60; ++i) text += fmt::format("const c{0} = c{1} * c{1}\n", i, i - 1);
  CHECK_THAT(error_in(text + kernel_with("x[] = c60")), contains("more than 800000 expressions"));
}

TEST_CASE("records that double or deepen at each level are refused too") {
  std::string doubling = "let r0 = {flag} ";
  std::string deepening = doubling;
  for (int i = 1; i <= 200; ++i) {
    doubling += fmt::format("let r{0} = {{a = r{1}, b = r{1}}} ", i, i - 1);
    deepening += fmt::format("let r{0} = {{a = r{1}}} ", i, i - 1);
  }
  CHECK_THAT(error_in(kernel_with(doubling)), contains("more than 800000 expressions"));
  CHECK_THAT(error_in(kernel_with(deepening)), contains("nested more than 128 levels deep"));
}

TEST_CASE("searching thousands of overloads counts against the size") {
  CHECK_THAT(error_in(repeat("fn g(a: bool) {}", 20'000) + "fn g(a: f32) {}" +
                      kernel_with(repeat("g(1) ", 100'000))),
             contains("more than 800000 expressions"));
}

TEST_CASE("each level that passes a variable out counts against the size") {
  std::string declarations;
  std::string assignments;
  for (int i = 0; i < 8000; ++i) {
    declarations += fmt::format("var a{} = 0 ", i);
    assignments += fmt::format("a{} = 1 ", i);
  }
  std::string levels;
  for (int i = 0; i < 120; ++i)
    levels += i % 2 == 0 ? "if flag {" : fmt::format("for i{} in 0..2 {{", i);
  CHECK_THAT(error_in(kernel_with(declarations + levels + assignments + repeat("}", 120))),
             contains("more than 800000 expressions"));
}

TEST_CASE("a long chain of calls is refused before it exhausts the stack") {
  CHECK_THAT(error_in(tower(5000, "{0}(a)")), contains("nested more than 256 levels deep"));
}

TEST_CASE("text may be 1 MiB long, and no more") {
  std::string text = kernel_with("");
  text.resize(1 << 20, ' ');
  CHECK(parse(text).name == "k");
  CHECK(error_in(text + ' ') == "test.kiln: error: kernel text may be at most 1048576 bytes long");
}

TEST_CASE("a name may have 128 characters, and no more") {
  CHECK(parse("kernel " + repeat("a", 128) + "() {}").name.size() == 128);
  CHECK_THAT(error_in("kernel " + repeat("a", 129) + "() {}"),
             contains("test.kiln:1:8: error: a name may have at most 128 characters"));
}

TEST_CASE("a kernel may have 64 parameters, and no more") {
  std::string parameters;
  for (int i = 0; i < 64; ++i) parameters += fmt::format("a{}: f32, ", i);
  CHECK(parse("kernel k(" + parameters + ") {}").parameters.size() == 64);
  CHECK_THAT(error_in("kernel k(" + parameters + "b: f32) {}"),
             contains("test.kiln:1:8: error: a kernel has at most 64 parameters"));
}

TEST_CASE("a cause, and a need, travel along a loop's chain of thousands of variables") {
  constexpr int last = 20'000;
  std::string variables;
  std::string shifts;
  for (int i = 0; i <= last; ++i) variables += fmt::format("var v{} = f32(0) ", i);
  for (int i = 0; i < last; ++i) shifts += fmt::format("v{} = v{} ", i, i + 1);
  const ir::Kernel kernel = parse(fmt::format(
      "kernel k(x: inout f32[*n]) {{ each i in n {{ {} for j in 0..n {{ {} v{} = x[i] }} "
      "x[i] = v0 }} }}",
      variables, shifts, last));
  const ir::Op& store = kernel.body.ops.back().blocks[0].ops.back();
  CHECK(ir::Dependences(kernel)[store.operands.back()].on(ir::Dependence::element));
  const ir::Kernel swept = remove_dead_code(kernel);
  const std::vector<ir::Op>& ops = swept.body.ops.back().blocks[0].ops;
  CHECK(std::ranges::find(ops, ir::Opcode::loop, &ir::Op::code)->results.size() == last + 1);
}

TEST_CASE("a file full of kernels is checked to its end") {
  std::string text;
  for (int i = 0; i < 55'000; ++i) text += fmt::format("kernel k{}(){{}}\n", i);
  CHECK_THAT(error_in(text + "kernel k7(){}"),
             contains("test.kiln:55001:8: error: kernel 'k7' is defined twice"));
}

}  // namespace
}  // namespace kiln::test::limits_test
