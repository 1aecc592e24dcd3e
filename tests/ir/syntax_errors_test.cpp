#include "tests/ir/fixture.hpp"

namespace kiln::test::syntax_errors_test {
namespace {

TEST_CASE("a malformed definition is refused at the token that breaks it") {
  const std::vector<Mistake> mistakes{
      {"`let` x = 1", "expected 'kernel', 'fn', 'const' or 'import', but found the keyword 'let'"},
      {"language `2`",
       "this file is in version 2 of the language, but this Kiln reads only version 1; upgrade "
       "Kiln"},
      {"language `one`", "expected the language's version, such as 1, but found 'one'"},
      {"language 1 `language` 1",
       "expected 'kernel', 'fn', 'const' or 'import', but found 'language'"},
      {"import `3`", "expected a library module or a quoted path, but found '3'"},
      {"kernel `each`() {}", "expected a name, but found the keyword 'each'"},
      {"kernel k `{`}", "expected '(', but found '{'"},
      {"kernel k(x `f32`) {}", "expected ':', but found 'f32'"},
      {"kernel k(`3`: f32) {}", "expected a parameter, but found '3'"},
      {"kernel k(x: `\"f32\"`) {}", "expected a type, but found a string"},
      {"kernel k<`1`: int>() {}", "expected a type variable, but found '1'"},
      {"kernel k<T: `real`>() {}",
       "expected 'float', 'int', 'number', 'any' or a dtype, but found 'real'"},
      {"kernel k(x: f32[n | `2`]) {}", "expected '1', but found '2'"},
      {"fn f() -> f32 { `}`", "expected 'return', but found '}'"},
      {"fn f(x: bool) -> f32 { if x { `return` 1 } return 2 }",
       "'return' must be the last statement of a function that has a result",
       "give the result to a 'var' in each branch, and return that"},
  };
  for (const Mistake& mistake : mistakes) check_mistake(mistake);
}

TEST_CASE("a malformed statement is refused at the token that breaks it") {
  const std::vector<Mistake> mistakes{
      {"`#` note", "unexpected character '#'", "a comment starts with //"},
      {"let a = `!`true", "unexpected character '!'", "write 'not'"},
      {"let a = `@`", "unexpected character '@'"},
      {"print `\"`open", "this string does not end on its line"},
      {"let a = `1e999`", "this is not a number that f64 can hold"},
      {"let a = `1.0f`", "this is not a number that f64 can hold"},
      {"let a = `18446744073709551616`", "this is not an integer that 64 bits can hold"},
      {"let a = `12ab`", "this is not an integer that 64 bits can hold"},
      {"let a = 1 < 2 `<` 3", "comparisons do not chain", "write a < b and b < c"},
      {"let a = true `&`& true", "write 'and'"},
      {"let a = true `|`| true", "write 'or'"},
      {"let a = 1 + `)`", "expected a value, but found ')'"},
      {"let a = (1 `2`)", "expected ')', but found '2'"},
      {"let a `1`", "expected '=', but found '1'"},
      {"`3` = 1", "expected a statement, but found '3'"},
      {"for `0`..3 {}", "expected the loop's index, but found '0'"},
      {"for i in 3 `{`}", "expected '..', but found '{'"},
      {"each `in` 3 {}", "expected the element's index, but found the keyword 'in'"},
      {"each i, `in` 3 {}", "expected the block's index, but found the keyword 'in'"},
      {"each i, b in 3 `{`}", "expected 'by', but found '{'"},
      {"reduce a = `3`", "expected 'sum', 'min', 'max', 'all' or 'any', but found '3'"},
      {"require true, `3`", "expected a message in quotes, but found '3'"},
      {"print `\"{} {}\"`, 1", "the message has 2 of '{}', but 1 value follows it"},
      {"print `\"\"`, 1, 2", "the message has 0 of '{}', but 2 values follow it"},
  };
  for (const Mistake& mistake : mistakes) check_mistake(mistake, "kernel k() {", "}");
}

TEST_CASE("text that stops early says so") {
  CHECK_THAT(error_in("kernel k() {"),
             contains("test.kiln:1:13: error: expected '}', but found the end of the file"));
}

TEST_CASE("a column counts characters, whatever their bytes") {
  CHECK(error_in("\xef\xbb\xbfkernel k() {\tprint \"é\" × }") ==
        "test.kiln:1:24: error: unexpected character '×'\n"
        "    1 | kernel k() { print \"é\" × }\n"
        "      |                        ^\n"
        "note: only comments and strings may hold characters beyond ASCII");
}

TEST_CASE("every kind of line ending counts as one line") {
  const std::string ending = GENERATE("\n", "\r\n", "\r");
  CHECK(error_in("// a" + ending + ending + "oops" + ending) ==
        "test.kiln:3:1: error: expected 'kernel', 'fn', 'const' or 'import', but found 'oops'\n"
        "    3 | oops\n"
        "      | ^~~~");
}

TEST_CASE("control codes in the text never reach the terminal") {
  const std::string message = error_in("kernel \x1b[2J");
  CHECK_THAT(message, contains("unexpected character '\\x1b'"));
  CHECK_THAT(message, !contains("\x1b"));
}

TEST_CASE("a UTF-16 file is recognised") {
  CHECK_THAT(error_in(std::string("\xff\xfek\0", 4)),
             contains("test.kiln:1:1: error: this file is UTF-16; save it as UTF-8"));
}

}  // namespace
}  // namespace kiln::test::syntax_errors_test
