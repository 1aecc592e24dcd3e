#include "ir/print.hpp"

#include "src/signature/key.hpp"
#include "tests/ir/fixture.hpp"

namespace kiln::test::print_test {
namespace {

using signature::digest_of;

void check_round_trip(const ir::Kernel& kernel) {
  const std::string canonical = print_canonical(kernel);
  INFO(print(kernel));
  CHECK(print_canonical(parse(print(kernel))) == canonical);
  CHECK(print_canonical(parse(canonical)) == canonical);
}

TEST_CASE("the printer writes one operation to a line, under the source's names") {
  CHECK(print(parse("kernel scale<T: float>(x: inout T[*n], by: f32 = 2) {"
                    "  each i in n { let wide = f32(x[i]) x[i] = T(wide * by + 1) } }")) ==
        R"(kernel scale<T: float>(x: inout T[*n], by: f32 = 2.0) {
  each i in n {
    let v1 = x[i]
    let wide = f32(v1)
    let v2 = wide * by
    let v3 = f32(1.0)
    let v4 = v2 + v3
    let v5 = T(v4)
    x[i] = v5
  }
}
)");
}

TEST_CASE("every library kernel prints as text that parses back to it") {
  REQUIRE(kernels::kernel_names().size() >= 3);
  for (const std::string& name : kernels::kernel_names()) {
    check_round_trip(parse(std::string(kernels::module_text(name).value())));
  }
}

TEST_CASE("every form of the language prints as text that parses back to it") {
  check_round_trip(
      parse(GENERATE(as<std::string>{},
                     R"(kernel signature<T: f16 | bf16, U: any>(
       a: T[rows, const width], b: U[rows | 1, 4]?, c: out u8[], own: each inout f32[2],
       const mode: i8 = -3, step: each u64 = 0xffffffffffffffff, limit: f32 = -inf, seed: u32?) {
     require present(seed) or T != U, "no seed for {} and {}", mode, limit })",
                     R"(kernel literals(x: out f32[8], y: out f64[2], z: out i64[], h: out bf16[]) {
     x[0], x[1], x[2], x[3], x[4] = -0.0, nan, 0x1p-149, 0x1.fffffep127, 0x1.5c87fap-84
     x[5] = 0x1.5c87fcp-84
     y[0], y[1] = 0x1p-1074, 0.1
     z[] = -9223372036854775808
     h[] = 0.1 })",
                     R"(kernel control(x: inout i32[n], count: i32) {
     each i in n {
       var a, b = x[i], count
       for j in 0..count {
         a, b = b, a
         if a < 0 { for k in j..3 { a -= ~k } } else if not (b == 1) { b = -b } else { print "{}", a }
       }
       assert a != b
       x[i] = bitcast(i32, f32(a % b >> 1))
     } })",
                     R"(kernel stages(x: inout f32[*n], const twice: bool) {
     scratch kept: f32[*n]
     scratch peaks: f32[ceil_div(n, 64)]
     each i, block in n by 64 {
       kept[i], peaks[block] = x[i], block_max(x[i])
       reduce total = sum(x[i])
       reduce finite = all(is_finite(x[i]))
     }
     if twice { each i in n { x[i] = select(finite, kept[i] / total, peaks[i / 64]) } } })",
                     R"(kernel tiles(x: f16[m, const n], y: out f32[m, n], totals: inout f32[n],
                       const is_short: bool = m <= 8) {
     let rows = select(is_short or target_sm() == 0, 16, target_shared_bytes() / 1024)
     grid i in ceil_div(m, 16), j in target_processors() schedule warps = 1, overlap = is_short {
       let down, across = i * rows + row_index(rows), column_index(n)
       let tile = x[down, across where down > j]
       var sum = broadcast(f32(0), n, n)
       for k in 0..j { sum = dot(transpose(tile), tile, sum) + dot(tile, tile) }
       y[down, across where across != 1] = fast_exp2(sum - row_max(sum))
       atomic_add(totals[across where j == 0], column_sum(sum))
     } })",
                     R"(fn f(v1: f32) -> f32 { let T = v1 * v1 let x = T + 1 return x }
   kernel clashes<T: float>(x: inout T[], v1: f32, v: f32) {
     let min = f(f(v1)) x[] = T(min(min, v)) })")));
}

TEST_CASE("a digest ignores how the text was laid out and encoded") {
  const std::string plain = digest_of(parse("kernel k(x: inout f32[]) {\n  x[] = x[] * 1000\n}\n"));
  CHECK(digest_of(parse(
            GENERATE(as<std::string>{}, "\xef\xbb\xbfkernel k(x: inout f32[]) { x[] = x[] * 1000 }",
                     "kernel k(x: inout f32[]) {\r\n\tx[] = x[] * 1000\r\n}\r\n",
                     "// größer ×\nkernel k(x: inout f32[]) { x[] *= 1e3 } // \xff",
                     "kernel k(x: inout f32[],) { let old = x[]; x[] = old * 1_000; }"),
            "elsewhere/other.kiln")) == plain);
}

TEST_CASE("a digest notices every change of meaning") {
  const std::string plain = digest_of(parse("kernel k(x: inout f32[], a: f32) { x[] = a + 0.0 }"));
  CHECK(digest_of(
            parse(GENERATE(as<std::string>{}, "kernel k(x: inout f32[], a: f32) { x[] = a + -0.0 }",
                           "kernel k(x: inout f32[], a: f32) { x[] = a - 0.0 }",
                           "kernel k(x: inout f32[], const a: f32) { x[] = a + 0.0 }",
                           "kernel k(x: inout f32[], a: f32?) { x[] = a + 0.0 }",
                           "kernel k(a: f32, x: inout f32[]) { x[] = a + 0.0 }"))) != plain);
}

TEST_CASE("the comment above a kernel is its documentation") {
  CHECK(parse("// Apart.\r\n\r\n// One,\r\n// two.\r\nkernel k() {}").documentation ==
        "One,\ntwo.");
}

TEST_CASE("a comment at the end of the line before is not a kernel's documentation") {
  CHECK(parse("const A = 1  // A's.\nkernel k() {}").documentation.empty());
  CHECK(parse("const A = 1  // A's.\n// Its own.\nkernel k() {}").documentation == "Its own.");
}

}  // namespace
}  // namespace kiln::test::print_test
