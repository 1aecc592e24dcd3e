#include <array>

#include "kiln/kiln.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::interpreter_test {
namespace {

struct Interpreter {
  std::vector<std::string> lines;
  Runtime runtime{{.interpret = true,
                   .on_message = [this](std::string_view line) { lines.emplace_back(line); }}};
  std::array<std::int32_t, 4> x{5, 6, 7, 8};

  /// `body` is line 2.
  void run(const std::string& body) {
    const Tensor tensor(x.data(), DType::i32, {4});
    runtime.parse("kernel k(x: inout i32[n]) {\n" + body + "\n}")({tensor});
  }
  std::string fault_in(const std::string& body) {
    return message_of<Error>([&] { run(body); });
  }
};

TEST_CASE_METHOD(Interpreter,
                 "print speaks for each element that reaches it, and nothing is compiled") {
  run(R"(print "{} of {}", true, n each i in n { if i % 2 == 1 { print "x[{}] / 4 = {}", i, f32(x[i]) / 4 } })");
  CHECK(lines == std::vector<std::string>{"true of 4", "x[1] / 4 = 1.5", "x[3] / 4 = 2.0"});
  CHECK(runtime.stats().compiles == 0);
}

TEST_CASE_METHOD(Interpreter, "a failed assertion names its line and its element") {
  CHECK(fault_in(R"(each i in n { assert x[i] < 7, "got {}", x[i] })") ==
        "<text>:2:22: error: assertion failed at element 2: got 7\n"
        "    2 | each i in n { assert x[i] < 7, \"got {}\", x[i] }\n"
        "      |                      ^~~~~~~~");
  CHECK_THAT(fault_in("assert n == 3"), contains("<text>:2:8: error: assertion failed\n"));
}

TEST_CASE_METHOD(Interpreter, "a bad index is reported with the tensor's shape") {
  CHECK_THAT(fault_in("each i in n { let a = x[i - 1] }"),
             contains("<text>:2:23: error: index [-1] is outside 'x', whose shape is [4]"));
  CHECK_THAT(fault_in("scratch s: f32[2, 3] s[0, 3] = 1"),
             contains("<text>:2:22: error: index [0, 3] is outside 's', whose shape is [2, 3]"));
}

TEST_CASE_METHOD(Interpreter, "an index in a branch that is not taken is not checked") {
  run("scratch s: i32[n] each i in n { s[i] = x[i] } each i in n { if i > 0 { x[i] = s[i - 1] } }");
  CHECK(x == std::array{5, 5, 6, 7});
}

TEST_CASE_METHOD(Interpreter, "two elements that write one place are both named") {
  CHECK_THAT(fault_in("each i in n { x[i / 2 + 1] = 0 }"),
             contains("<text>:2:15: error: x[1] is written by both 0 and 1 of this stage"));
}

TEST_CASE_METHOD(Interpreter, "a race that a constant brings about is named too") {
  CHECK_THAT(fault_in("grid p in 1 {} each i in n { x[select(target_sm() == 0, 2, i)] = 0 }"),
             contains("x[2] is written by both 0 and 1 of this stage"));
}

TEST_CASE_METHOD(Interpreter, "a block may write its one result, and a later stage write over it") {
  run("each i, b in n by 2 { x[b] = i32(block_sum(i)) } each i in 1 { x[i] += 10 }");
  CHECK(x == std::array{11, 5, 7, 8});
}

TEST_CASE_METHOD(Interpreter, "scratch that nothing has written cannot be read") {
  CHECK_THAT(fault_in("scratch s: i32[n] each i in 3 { s[i] = 0 } each i in n { x[i] = s[i] }"),
             contains("<text>:2:65: error: s[3] is read before anything has written it"));
}

TEST_CASE_METHOD(Interpreter, "operators bind as the manual says") {
  run("x[0], x[1], x[2] = 1 + x[0] * 2 << 1, i32(x[1] & 3 == 2), i32(not x[2] < 0 and -x[2] % 4 == "
      "-3)");
  CHECK(x == std::array{22, 1, 1, 8});
}

}  // namespace
}  // namespace kiln::test::interpreter_test
