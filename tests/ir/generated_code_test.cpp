#include "codegen/compile.hpp"
#include "ir/passes/pipeline.hpp"
#include "tests/ir/fixture.hpp"
#include "tests/support/compilers.hpp"

namespace kiln::test::generated_code_test {
namespace {

using codegen::Target;

std::string source_of(const ir::Kernel& kernel, const Target& target) {
  return codegen::generate(lower(kernel, plain_call(kernel)), target).source;
}

/// One kernel that has each name as a tensor or a scalar, and one that has each as a local.
std::vector<std::string> kernels_named_after(const std::vector<std::string>& names) {
  std::string parameters;
  std::string locals;
  for (const std::string& name : names) {
    parameters += name + ": f32, ";
    locals += fmt::format("let {0} = a * a + 1 a = a / {0}\n", name);
  }
  return {fmt::format("kernel main({} x: inout f32[*n]) {{ each i in n {{ x[i] = x[i] + {} }} }}",
                      parameters, fmt::join(names, " + ")),
          fmt::format("kernel __global__(x: inout f32[*n], y: out f32[]) {{ each i in n by 64 {{"
                      "var a = x[i] {} x[i] = block_sum(a) reduce r = sum(a) }} y[] = r }}",
                      locals)};
}

TEST_CASE("generated code carries the lines of the kernel's text") {
  const ir::Kernel kernel = parse(
      "kernel k(x: inout f32[*n]) {\n  each i in n {\n\n    x[i] = sqrt(x[i])\n  }\n}", "a/b.kiln");
  const std::string cuda = source_of(kernel, Target::parse("sm_86"));
  CHECK_THAT(cuda, contains("#line 4") && contains("\"b.kiln\"") && !contains("a/b"));
  CHECK_THAT(source_of(kernel, Target::parse("x86-64-v3")), contains("; b.kiln:4\n"));
}

TEST_CASE("only a bf16 dot in multiples of 16 uses AMX, and only on a target that has it") {
  const auto [name, dtype, rows, depth, is_on_amx] = GENERATE(
      table<const char*, DType, int, int, bool>({{"x86-64-v4-amx", DType::bf16, 16, 48, true},
                                                 {"x86-64-v4-amx", DType::bf16, 4, 32, false},
                                                 {"x86-64-v4-amx", DType::bf16, 16, 8, false},
                                                 {"x86-64-v4-amx", DType::f16, 16, 32, false},
                                                 {"x86-64-v4", DType::bf16, 16, 32, false}}));
  const Target target = Target::parse(name);
  if (const std::string why = why_no_compiler(target); !why.empty()) SKIP_TEST(why);
  const ir::Kernel kernel = parse(fmt::format(
      "kernel k<T: f16 | bf16>(a: f32[n, n], b: T[n, n], y: out f32[n, n]) {{ grid p in 1 {{\n"
      "  let r, c = row_index({0}), column_index(16)\n"
      "  y[r, c] = dot(T(a[r, column_index({1})]), b[row_index({1}), c]) }} }}",
      rows, depth));
  const auto [plan, source, grids] =
      codegen::generate(lower(kernel, plain_call(kernel, dtype)), target);
  CHECK(plan.uses_amx == is_on_amx);
  const std::string assembly = codegen::build(source, target, {}, true).assembly;
  for (const char* instruction : {"ldtilecfg", "vcvtne2ps2bf16", "tdpbf16ps", "tilerelease"}) {
    INFO(fmt::format("{} in {} x {} of {} on {}", instruction, rows, depth, name_of(dtype), name));
    CHECK((assembly.find(instruction) != std::string::npos) == is_on_amx);
  }
}

TEST_CASE("names that mean something to a compiler are only names") {
  const Target target = Target::parse(GENERATE("x86-64-v3", "sm_86"));
  if (const std::string why = why_no_compiler(target); !why.empty()) SKIP_TEST(why);
  for (const std::string& text : kernels_named_after({"class",      "int",
                                                      "float",      "asm",
                                                      "this",       "while",
                                                      "NULL",       "__LINE__",
                                                      "_Pragma",    "__CUDACC__",
                                                      "defined",    "linux",
                                                      "threadIdx",  "blockIdx",
                                                      "warpSize",   "arguments",
                                                      "member",     "members",
                                                      "count",      "chunk",
                                                      "lane",       "first",
                                                      "record",     "entry",
                                                      "define",     "label",
                                                      "undef",      "_",
                                                      "__",         "v1",
                                                      "fmaf",       "CUDART_VERSION",
                                                      "Arguments1", "cudaStreamLegacy"})) {
    INFO(text);
    CHECK_FALSE(codegen::build(source_of(parse(text), target), target, {}).binary.empty());
  }
}

TEST_CASE("a file's name and a kernel's messages never become code") {
  const Target target = Target::parse(GENERATE("x86-64-v3", "sm_86"));
  if (const std::string why = why_no_compiler(target); !why.empty()) SKIP_TEST(why);
  const ir::Kernel kernel = parse(R"(// */ #error comment \
    kernel k(x: inout f32[*n]) {
      require n > 0, "*/ #error message \"
      each i in n { print "#error print" x[i] += 1 }
    })",
                                  "it's \"quoted\"\n#error file\\");
  const std::string source = source_of(kernel, target);
  CHECK_THAT(source, !contains("#error") && contains("it_s__quoted___error_file_"));
  CHECK_FALSE(codegen::build(source, target, {}).binary.empty());
}

}  // namespace
}  // namespace kiln::test::generated_code_test
