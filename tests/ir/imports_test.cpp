#include "ir/print.hpp"
#include "tests/ir/fixture.hpp"
#include "tests/support/temporary_folder.hpp"

namespace kiln::test::imports_test {
namespace {

struct Project : TemporaryFolder {
  [[nodiscard]] std::string code_of(std::string_view text) const {
    return print_canonical(ir::parse_path(write("main.kiln", text), kernels::module_text).at(0));
  }
  [[nodiscard]] std::string error_of(std::string_view text) const {
    return message_of<CompileError>([&] { return code_of(text); });
  }
};

const std::string storing_f = " kernel k(x: out i64[]) { x[] = f() }";

std::string code_that_stores(int value) {
  return print_canonical(parse(fmt::format("kernel k(x: out i64[]) {{ x[] = {} }}", value)));
}

TEST_CASE_METHOD(Project, "a path is relative to the file that imports it") {
  std::filesystem::create_directory(path() / "parts");
  write("parts/outer.kiln", R"(import "inner.kiln" fn f() -> i64 { return SIZE })");
  write("parts/inner.kiln", "const SIZE = 7");
  CHECK(code_of(R"(import "parts/outer.kiln")" + storing_f) == code_that_stores(7));
}

TEST_CASE_METHOD(Project, "files may import each other, and one file may be imported twice") {
  write("other.kiln", R"(import "main.kiln" fn f() -> i64 { return SIZE })");
  CHECK(code_of(R"(import "other.kiln" import "./other.kiln" const SIZE = 3)" + storing_f) ==
        code_that_stores(3));
}

TEST_CASE_METHOD(Project, "recursion through two files is refused") {
  write("other.kiln", R"(import "main.kiln" fn g() -> i64 { return f() })");
  CHECK_THAT(error_of(R"(import "other.kiln" fn f() -> i64 { return g() })"),
             contains("other.kiln:1:43: error: 'f' calls itself"));
}

TEST_CASE_METHOD(Project, "a name with a leading underscore stays in its file") {
  write("other.kiln", "const _SIZE = 5 fn f() -> i64 { return _SIZE }");
  CHECK(code_of(R"(import "other.kiln" const _SIZE = 6)" + storing_f) == code_that_stores(5));
  CHECK_THAT(error_of(R"(import "other.kiln" kernel k() { let a = _SIZE })"),
             contains("main.kiln:1:42: error: unknown name '_SIZE'\n"));
}

TEST_CASE_METHOD(Project, "an import's own imports are not passed on") {
  write("other.kiln", "import optim");
  CHECK_THAT(error_of(R"(import "other.kiln" kernel k() { let a = bias_correction(0.5, 1) })"),
             contains("unknown function 'bias_correction'"));
}

TEST_CASE_METHOD(Project, "a function may name the dtype that literals alone give it") {
  const std::string same = "fn same<T: f32 | f64 = f32>(x: T) -> T { return x } ";
  CHECK(code_of(same +
                "kernel k(x: out f32[], y: inout f64[]) { x[], y[] = same(0.1), same(y[]) }") ==
        code_of("kernel k(x: out f32[], y: inout f64[]) { x[], y[] = f32(0.1), y[] }"));
  CHECK_NOTHROW(
      code_of("import optim kernel k(x: out f32[], lr: f64) { x[] = decay(1, lr, 0.1) }"));
  CHECK_THAT(error_of("fn f<T: float = i32>(x: T) {}"),
             contains("expected one of the type variable's dtypes"));
}

TEST_CASE_METHOD(Project, "a name in two imports must be settled by the file itself") {
  write("a.kiln", "fn f() -> i64 { return 1 }");
  write("b.kiln", "fn f() -> i64 { return 2 }");
  const std::string both = R"(import "a.kiln" import "b.kiln")";
  CHECK_THAT(error_of(both + storing_f), contains("main.kiln:1:64: error: two imports define 'f'"));
  CHECK(code_of(both + " fn f() -> i64 { return 3 }" + storing_f) == code_that_stores(3));
}

TEST_CASE("a file's own function hides a built-in one") {
  CHECK(print_canonical(
            parse("fn abs() -> i64 { return 4 } kernel k(x: out i64[]) { x[] = abs() }")) ==
        code_that_stores(4));
}

TEST_CASE_METHOD(Project, "an import that cannot be read gives the path and the reason") {
  CHECK_THAT(error_of(R"(import "gone.kiln")"),
             contains("main.kiln:1:8: error: cannot read '" + (path() / "gone.kiln").string() +
                      "': No such file or directory"));
  CHECK_THAT(error_of(R"(import ".")"), contains("Is a directory"));
}

TEST_CASE_METHOD(Project, "a chain of imports has a limit") {
  for (int i = 0; i < 100; ++i) write(fmt::format("{}", i), fmt::format("import \"{}\"", i + 1));
  CHECK_THAT(error_of(R"(import "0")"), contains("a kernel may draw on at most 64 files"));
}

TEST_CASE("a copy of 0.1's attention is told what to write in its place") {
  for (const std::string name : {"attention_blocks", "attention_options", "attention_schedule"}) {
    check_mistake({"import `" + name + "`", "the library has no module '" + name + "'",
                   "in place of a copy of Kiln 0.1's attention, call `attend(q, k, v, o, score = "
                   "fn(s, at) => ..., mask = fn(at) => ...)` from `import attention`; see "
                   "docs/attention.md"});
  }
}

TEST_CASE("text imports from the library alone") {
  check_mistake({"import `mine`", "the library has no module 'mine'",
                 "to import a file, quote its path: import \"mine.kiln\""});
  check_mistake(
      {"import `\"mine.kiln\"`", "only a kernel that was loaded from a file can import a file"});
}

}  // namespace
}  // namespace kiln::test::imports_test
