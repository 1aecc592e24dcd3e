#include "codegen/cpu/llvm.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <future>
#include <vector>

#include "codegen/cpu/image.hpp"
#include "codegen/cpu/image_format.hpp"
#include "kiln/error.hpp"
#include "tests/platform/probe.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::llvm_test {
namespace {

using codegen::Image;
using codegen::Llvm;
using codegen::Target;

constexpr Target v2{Target::Kind::cpu, 2}, v3{Target::Kind::cpu, 3}, v4{Target::Kind::cpu, 4};

Llvm::Output compile(std::string_view source, const Target& target = v2) {
  const char* chosen = std::getenv("KILN_LIBLLVM");
  return Llvm::open(chosen != nullptr ? chosen : "").compile(source, target, true);
}

std::string failure_of(std::string_view source) {
  return message_of<CompileError>([&] { compile(source); });
}

template <typename Signature>
Signature* entry(const Image& image, std::string_view name) {
  return reinterpret_cast<Signature*>(image.function(name));
}

constexpr const char* arithmetic = R"(
  declare <16 x float> @llvm.fma.v16f32(<16 x float>, <16 x float>, <16 x float>)
  declare <16 x float> @llvm.floor.v16f32(<16 x float>)
  define void @fused(ptr %p) {
    %slot = alloca <16 x float>
    %loaded = load <16 x float>, ptr %p, align 4
    store <16 x float> %loaded, ptr %slot
    %x = load <16 x float>, ptr %slot
    %whole = call <16 x float> @llvm.floor.v16f32(<16 x float> %x)
    %minus = fneg <16 x float> %whole
    %y = call <16 x float> @llvm.fma.v16f32(<16 x float> %x, <16 x float> %x, <16 x float> %minus)
    store <16 x float> %y, ptr %p, align 4
    ret void
  }
  define float @unfused(float %x) {
    %square = fmul float %x, %x
    %y = fadd float %square, -1.0
    ret float %y
  })";

constexpr const char* conversions = R"(
  define i16 @from_float(float %x) {
    %h = fptrunc float %x to half
    %b = bitcast half %h to i16
    ret i16 %b
  }
  define i16 @from_double(double %x) {
    %h = fptrunc double %x to half
    %b = bitcast half %h to i16
    ret i16 %b
  }
  define float @to_float(i16 %b) {
    %h = bitcast i16 %b to half
    %x = fpext half %h to float
    ret float %x
  })";

}  // namespace

TEST_CASE("every level fuses exactly where the code says so") {
  const Target target = GENERATE(v2, v3, v4);
  if (!target.runs_on_host()) SKIP_TEST("this CPU is below " + target.name());
  const Image image(compile(arithmetic, target).image);
  const float x = 1 + 0x1p-12F;
  std::vector<float> values(16, x);
  entry<void(float*)>(image, "fused")(values.data());
  CHECK(values == std::vector(16, 0x1p-11F + 0x1p-24F));
  CHECK(entry<float(float)>(image, "unfused")(x) == 0x1p-11F);
}

TEST_CASE("vectors are as wide as the level allows, and stack slots become registers") {
  CHECK_THAT(compile(arithmetic, v4).assembly,
             contains("%zmm") && !contains("%ymm") && !contains("%rsp"));
  CHECK_THAT(compile(arithmetic, v3).assembly, contains("%ymm") && !contains("%zmm"));
}

TEST_CASE("an image holds constants, calls within itself and imports, at any address") {
  constexpr const char* source = R"(
    @table = constant [3 x i32] [i32 10, i32 20, i32 30]
    declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)
    define internal i32 @pick(i64 %i) noinline {
      %p = getelementptr i32, ptr @table, i64 %i
      %x = load i32, ptr %p
      ret i32 %x
    }
    define void @push(ptr %to, i64 %bytes, i64 %i) {
      %next = getelementptr i32, ptr %to, i64 1
      call void @llvm.memmove.p0.p0.i64(ptr %next, ptr %to, i64 %bytes, i1 false)
      %x = call i32 @pick(i64 %i)
      store i32 %x, ptr %to
      ret void
    })";
  const std::string bytes = compile(source).image;
  const Image first(bytes);
  const Image second(bytes);
  std::array values{1, 2, 3};
  entry<void(int*, long, long)>(first, "push")(values.data(), 8, 2);
  entry<void(int*, long, long)>(second, "push")(values.data(), 8, 0);
  CHECK(values == std::array{10, 30, 1});
  CHECK_THAT(message_of<Error>([&] { (void)first.function("pick"); }),
             contains("no function 'pick'"));

  std::ifstream maps("/proc/self/maps");
  std::string permissions;
  for (std::string line; std::getline(maps, line);) {
    if (std::stoull(line, nullptr, 16) > std::bit_cast<std::uintptr_t>(first.function("push")))
      break;
    permissions = line.substr(line.find(' ') + 1, 3);
  }
  CHECK(permissions == "r-x");
}

TEST_CASE("f16 conversions by import give the bits of the CPU's own instructions") {
  if (!v3.runs_on_host()) SKIP_TEST("this CPU has no F16C to compare with");
  const Image imported(compile(conversions, v2).image);
  const Image native(compile(conversions, v3).image);
  const auto widen = entry<float(std::uint16_t)>(native, "to_float");
  const auto narrow = entry<std::uint16_t(float)>(native, "from_float");
  const auto widen_by_import = entry<float(std::uint16_t)>(imported, "to_float");
  const auto narrow_by_import = entry<std::uint16_t(float)>(imported, "from_float");
  int differences = 0;
  for (std::uint32_t half = 0; half <= 0xffff; ++half) {
    if ((half & 0x7fff) > 0x7c00) continue;
    const auto bits = std::bit_cast<std::uint32_t>(widen(half));
    differences += std::bit_cast<std::uint32_t>(widen_by_import(half)) != bits;
    for (const std::uint32_t past : {0, 0xfff, 0x1000, 0x1001, 0x400000}) {
      const auto x = std::bit_cast<float>(bits + past);
      if (!std::isnan(x)) differences += narrow_by_import(x) != narrow(x);
    }
  }
  CHECK(differences == 0);
  // Through f32, this would round twice and give 1.
  CHECK(entry<std::uint16_t(double)>(imported, "from_double")(1 + 0x1p-11 + 0x1p-40) == 0x3c01);
}

TEST_CASE("threads that compile at once get the same image") {
  auto other = std::async(std::launch::async, [] { return compile(arithmetic, v3).image; });
  const std::string image = compile(arithmetic, v3).image;
  CHECK(image == other.get());
}

TEST_CASE("code that LLVM or the linker refuses is an error, and the next compile works") {
  CHECK_THAT(failure_of("\ndefine void @f() { jump }"), contains("kernel.ll:2:"));
  CHECK_THAT(failure_of("define i32 @f() { %a = add i32 %a, 1  ret i32 %a }"),
             contains("cannot verify"));
  CHECK_THAT(failure_of("declare void @puts()  define void @f() { call void @puts()  ret void }"),
             contains("calls 'puts'"));
  CHECK_THAT(failure_of("@g = global i32 1  define ptr @f() { ret ptr @g }"), contains("writable"));
  CHECK_THAT(failure_of(R"(declare void @g() "dontcall-error"="a diagnostic"
                           define void @f() { call void @g()  ret void })"),
             contains("a diagnostic"));
  CHECK(entry<float(float)>(Image(compile(arithmetic).image), "unfused")(3) == 8);
}

// In a process of its own, because the abandoned compile is a leak.
TEST_CASE("an error that LLVM treats as fatal leaves the process working", "[mock]") {
  const std::string beyond_v2 = R"(
    declare i32 @llvm.x86.bmi.pext.32(i32, i32)
    define i32 @f(i32 %x) {
      %y = call i32 @llvm.x86.bmi.pext.32(i32 %x, i32 %x)
      ret i32 %y
    })";
  CHECK_THAT(probe({}, {"llvm=" + beyond_v2, "cpu"}), contains("llvm failed: LLVM gave up") &&
                                                          contains("Cannot select") &&
                                                          contains("cpu: 2000"));
}

TEST_CASE("an LLVM that is missing or too old is named, with the setting", "[mock]") {
  CHECK_THAT(message_of<CompileError>([] { Llvm::open("/nowhere/libLLVM.so"); }),
             contains("not found: /nowhere/libLLVM.so") && contains("KILN_LIBLLVM"));
  CHECK_THAT(message_of<CompileError>([] { Llvm::open(KILN_MOCK_LLVM); }),
             contains("is older than LLVM 16"));
}

TEST_CASE("a malformed image is refused before any of it is mapped") {
  const auto refusal = [](const std::string& bytes) {
    return message_of<Error>([&] { const Image image(bytes); });
  };
  const std::string whole = compile("define void @f() { ret void }").image;
  for (std::size_t size = 0; size < whole.size(); ++size) {
    CHECK_THAT(refusal(whole.substr(0, size)), contains("cut short"));
  }
  CHECK_THAT(refusal(whole + "x"), contains("past its end"));
  CHECK_THAT(refusal("KIMG\x02" + whole.substr(5)), contains("another version"));

  const std::string memory(16, '\xc3');
  CHECK_THAT(refusal(codegen::encode_image({{{"f", 16}}, {}, memory})), contains("outside"));
  CHECK_THAT(refusal(codegen::encode_image({{{"f", 0}}, {{"memcpy", 9}}, memory})),
             contains("outside"));
  CHECK_THAT(refusal(codegen::encode_image({{{"f", 0}}, {{"puts", 8}}, memory})),
             contains("unknown function 'puts'"));
}

}  // namespace kiln::test::llvm_test
