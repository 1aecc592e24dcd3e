// Dots of 8-bit and 32-bit factors, against sums in f64.
#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <functional>

#include "tests/support/catch.hpp"
#include "tests/tiles/harness.hpp"
#include "tests/tiles/scheduling.hpp"

namespace kiln::test::dots_test {
namespace {

using Kind = Backend::Kind;

struct Types {
  DType a, b;
  bool is_tf32 = false;

  [[nodiscard]] DType sum() const { return ir::is_integer(a) ? DType::i32 : DType::f32; }
  [[nodiscard]] std::string name() const {
    return is_tf32 ? "tf32" : fmt::format("{} by {}", name_of(a), name_of(b));
  }
};

constexpr Types int8{DType::i8, DType::i8}, e4m3{DType::f8e4m3, DType::f8e4m3};
constexpr Types single{DType::f32, DType::f32}, tf32{DType::f32, DType::f32, true};

/// y = a b, tile by tile.
struct Product {
  Types types;
  int rows = 64, columns = 64, depth = 64;
  /// For each factor, 'T' if its tensor holds the transpose.
  std::string order = "NT";
  std::string schedule;
  /// What each step's product is multiplied by.
  std::string scales;
  Layout layout = Layout::dense;

  [[nodiscard]] std::string name() const {
    return fmt::format("{} {} {}x{}x{} {} {} layout {}", types.name(), order, rows, columns, depth,
                       schedule, scales, static_cast<int>(layout));
  }

  [[nodiscard]] std::string text() const {
    const bool turns_a = order[0] == 'T', turns_b = order[1] == 'T';
    return fmt::format(
        R"(kernel f(a: {0}[{1}], b: {2}[{3}], y: out {4}[m, n]) {{
          grid i in ceil_div(m, {5}), j in ceil_div(n, {6}) {8} {{
            let r, c = i * {5} + row_index({5}), j * {6} + column_index({6})
            var sum = {4}(0)
            for step in 0..ceil_div(i32(k), {7}) {{
              let down, across = step * {7} + row_index({7}), step * {7} + column_index({7})
              sum += dot({9}({10}), {9}({11})) {12}
            }}
            y[r, c] = sum }} }})",
        name_of(types.a), turns_a ? "k, m" : "m, k", name_of(types.b), turns_b ? "n, k" : "k, n",
        name_of(types.sum()), rows, columns, depth, schedule, types.is_tf32 ? "tf32" : "",
        turns_a ? "transpose(a[down, transpose(r)])" : "a[r, across]",
        turns_b ? "transpose(b[transpose(c), across])" : "b[down, c]", scales);
  }
};

Array transposed(const Array& x) {
  Array turned = Array::filled(x.dtype, {x.shape[1], x.shape[0]}, 0);
  for (std::int64_t i = 0; i < std::ssize(x.values); ++i)
    turned.values[i % x.shape[1] * x.shape[0] + i / x.shape[1]] = x.values[i];
  return turned;
}

double in_tf32(double x) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(static_cast<float>(x)) >> 13 << 13);
}

/// Of a row, a column and a depth.
using Weight = std::function<double(int, int, int)>;

/// Each element may be off by `error` times the sum of its terms' magnitudes.
Problem problem_of(const Product& product, const Array& a, const Array& b, double error = 0,
                   const Weight& weight = nullptr) {
  const int m = static_cast<int>(a.shape[0]), depth = static_cast<int>(a.shape[1]);
  const int n = static_cast<int>(b.shape[1]);
  std::vector<double> sums(std::size_t{1} * m * n), bounds(sums.size());
  for (int i = 0; i < m * n; ++i) {
    for (int k = 0; k < depth; ++k) {
      const double x = a.values[i / n * depth + k], y = b.values[k * n + i % n];
      double term = product.types.is_tf32 ? in_tf32(x) * in_tf32(y) : x * y;
      if (weight) term *= weight(i / n, i % n, k);
      sums[i] += term;
      bounds[i] += error * (std::abs(term) + 0x1p-126);
    }
    if (std::abs(sums[i]) >= 0x1p128) sums[i] *= HUGE_VAL;
  }
  const Call call{product.text(),
                  {{"a", (product.order[0] == 'T' ? transposed(a) : Array(a)).in(product.layout)},
                   {"b", (product.order[1] == 'T' ? transposed(b) : Array(b)).in(product.layout)}},
                  {{"y", Array::filled(product.types.sum(), {m, n}, 77)}}};
  return {call, [=](const Arrays& outputs) {
            Array y = outputs.at("y");
            for (std::size_t i = 0; i < sums.size(); ++i) {
              if (std::isfinite(sums[i]) && std::abs(y.values[i] - sums[i]) <= bounds[i])
                y.values[i] = sums[i];
            }
            return mismatch(y, sums);
          }};
}

/// But for plain f32, values whose sums are exact in any order.
Array factor(DType dtype, bool is_tf32, const Sizes& shape, unsigned seed) {
  if (dtype == DType::i8) return Array::integers(dtype, shape, -128, 127, seed);
  if (dtype == DType::u8) return Array::integers(dtype, shape, 0, 255, seed);
  if (dtype == DType::f32 && !is_tf32) return Array::normal(dtype, shape, seed);
  Array array = Array::integers(dtype, shape, -4, 4, seed);
  // Bits that TF32 drops, and that would round it up.
  for (double& value : array.values) value += is_tf32 ? std::copysign(0x3p-12, value) * !!value : 0;
  return array;
}

/// Tiles hang over every edge. A GPU's loop goes round its slots, which an interpreter has no time
/// for.
Case case_of(const Product& product, const Weight& weight = nullptr) {
  return {product.name(), [=](Kind kind) {
            const auto [a, b, is_tf32] = product.types;
            const bool is_large = kind == Kind::gpu;
            const int m = is_large ? product.rows + 16 : std::max(product.rows - 16, 16);
            const int n = is_large ? product.columns + 48 : std::max(product.columns - 16, 16);
            const int k = ((is_large ? 6 : 1) * product.depth / 16 + 1) * 16;
            return problem_of(product, factor(a, is_tf32, {m, k}, 1), factor(b, is_tf32, {k, n}, 2),
                              a == DType::f32 && !is_tf32 ? 0x1p-21 : 0, weight);
          }};
}

int failures_of(const std::vector<Product>& products) {
  std::vector<Case> cases;
  for (const Product& product : products) cases.push_back(case_of(product));
  return failures_in(cases);
}

TEST_CASE("8-bit and 32-bit factors multiply whichever way they lie", "[dots]") {
  std::vector<Product> products;
  for (const Types& types : {int8, e4m3, single, tf32}) {
    for (const char* order : {"NT", "NN", "TT", "TN"})
      products.push_back({types, 64, 64, types.a == DType::f32 ? 48 : 160, order});
  }
  CHECK(failures_of(products) == 0);
}

TEST_CASE("8-bit factors of one kind may differ in type", "[dots]") {
  CHECK(failures_of({{{DType::u8, DType::i8}},
                     {{DType::i8, DType::u8}},
                     {{DType::u8, DType::u8}},
                     {{DType::f8e4m3, DType::f8e5m2}},
                     {{DType::f8e5m2, DType::f8e4m3}, 16, 64},
                     {{DType::f8e5m2, DType::f8e5m2}}}) == 0);
}

TEST_CASE("8-bit and 32-bit dots take tiles of any size", "[dots][slow]") {
  std::vector<Product> products;
  for (const Types& types : {int8, e4m3, single, tf32}) {
    const int depth = types.a == DType::f32 ? 32 : 128;
    products.insert(products.end(),
                    {{types, 128, 256, depth, "NT", "schedule warps = 8"},
                     {types, 256, 128, depth, "NN", "schedule warps = 8"},
                     {types, 64, 96, depth, "NT", "schedule warps = 8"},
                     {types, 16, 128, depth},
                     {types, 1, 40, 24, "NN"},
                     {types, 19, 37, 21, "TN"},
                     {.types = types, .depth = 32, .order = "NN", .layout = Layout::misaligned}});
  }
  CHECK(failures_of(products) == 0);
}

TEST_CASE("each step of an FP8 product may have scales of its own", "[dots]") {
  const auto scaled = [](int rows, int columns, int depth, const char* scales, auto weight) {
    return case_of({e4m3, rows, columns, depth, "NT", "schedule warps = 8", scales},
                   [=](int r, int c, int k) { return weight(r, c, k / depth); });
  };
  const auto by_all = [](int r, int c, int step) { return (r + step) % 5 * (c % 7 - 3); };
  const char* all = "* f32((r + step) % 5) * f32(c % 7 - 3)";
  CHECK(failures_in({scaled(256, 128, 128, "* f32((r + step) % 5) * f32(step + 1)",
                            [](int r, int, int step) { return (r + step) % 5 * (step + 1); }),
                     scaled(128, 256, 128, all, by_all), scaled(16, 128, 256, all, by_all)}) == 0);
}

TEST_CASE("a long FP8 sum keeps its small terms", "[dots]") {
  const auto make = [](int depth) {
    return Case{fmt::format("steps of {}", depth), [=](Kind kind) {
                  const int k = kind == Kind::gpu ? 16384 : 1024;
                  Array a = Array::integers(DType::f8e4m3, {16, k}, 4, 7, 1);
                  Array b = Array::integers(DType::f8e4m3, {k, 16}, 4, 7, 2);
                  return problem_of({e4m3, 64, 16, depth}, a, b, 0x1p-13);
                }};
  };
  CHECK(failures_in({make(64), make(512)}) == 0);
}

TEST_CASE("a sum of integers is exact beyond f32, and wraps around", "[dots]") {
  const Call call{
      "kernel f(a: u8[n, n], y: out i32[n, n]) { grid p in 1 {\n"
      "  let r, c = row_index(64), column_index(64)\n"
      "  y[r, c] = transpose(2147483000 - dot(a[r, c], a[r, c], r * 0 + c * 0 - 1001)) } }",
      {{"a", Array::filled(DType::u8, {64, 64}, 1)}},
      {{"y", Array::filled(DType::i32, {64, 64}, 0)}}};
  const std::vector<double> expected(4096, 2147483000.0 - 64 + 1001 - 0x1p32);
  const Judge judge = [=](const Arrays& got) { return mismatch(got.at("y"), expected); };
  CHECK(failures_in({{"u8", [=](Kind) { return Problem{call, judge}; }}}) == 0);
}

TEST_CASE("bit fields become 16-bit factors exactly, however wide they are", "[dots]") {
  struct Field {
    DType dtype;
    std::string text;
    int shift, mask, offset;
  };
  const std::vector<Field> fields{{DType::u8, "i32(x & 15) - 8", 0, 15, 8},
                                  {DType::u8, "i32(x >> 4) - 8", 4, 15, 8},
                                  {DType::u8, "x >> 1", 1, 127, 0},
                                  {DType::u8, "i32(x) - 128", 0, 255, 128},
                                  {DType::u16, "x >> 6 & 0x55", 6, 0x55, 0},
                                  {DType::u16, "i32(x >> 9) - 128", 9, 127, 128},
                                  {DType::i32, "(x >> 20 & 7) - 129", 20, 7, 129},
                                  {DType::i32, "(x & 3) - 2", 0, 3, 2}};
  Array identity = Array::filled(DType::f32, {64, 64}, 0);
  for (std::size_t i = 0; i < 64; ++i) identity.values[i * 65] = 1;
  std::vector<Case> cases;
  for (const Field& field : fields) {
    for (const std::string_view half : {"f16", "bf16"}) {
      const int most = field.dtype == DType::i32 ? 1 << 29 : (1 << ir::bits_of(field.dtype)) - 1;
      const Array x =
          Array::integers(field.dtype, {64, 64}, field.dtype == DType::i32 ? -most : 0, most, 1);
      const Call call{fmt::format(R"(kernel f(a: {0}[n, n], b: f32[n, n], y: out f32[n, n]) {{
                        grid p in 1 {{ let r, c = row_index(64), column_index(64)
                          let x = a[r, c]
                          y[r, c] = dot({1}({2}), {1}(b[r, c])) }} }})",
                                  name_of(field.dtype), half, field.text),
                      {{"a", x}, {"b", identity}},
                      {{"y", identity}}};
      std::vector<double> expected = x.values;
      for (double& value : expected)
        value = (static_cast<int>(value) >> field.shift & field.mask) - field.offset;
      const Judge judge = [=](const Arrays& got) { return mismatch(got.at("y"), expected); };
      cases.push_back(
          {fmt::format("{}({})", half, field.text), [=](Kind) { return Problem{call, judge}; }});
    }
  }
  CHECK(failures_in(cases) == 0);
}

TEST_CASE("a dot's result is a factor of the next, on either side", "[dots]") {
  constexpr int size = 64;
  std::vector<Case> cases;
  for (const Types& types : {int8, e4m3, single, tf32}) {
    for (const bool is_left : {true, false}) {
      const std::string cast(types.is_tf32 ? "tf32" : name_of(types.a));
      const Array a = Array::integers(types.a, {size, size}, -3, 3, 1);
      const Array b = Array::integers(types.a, {size, size}, -3, 3, 2);
      const Call call{
          fmt::format(R"(kernel f(a: {0}[n, n], b: {0}[n, n], y: inout {1}[n, n], steps: i32) {{
            grid p in 1 {{ let r, c = row_index(64), column_index(64)
              var sum = y[r, c]
              for step in 0..steps {{
                let x, z = {2}(a[r, c]), {2}(b[r + step, c])
                let w = {2}(f32(i32(dot(x, transpose(z))) % 5))
                sum += dot({3})
              }}
              y[r, c] = sum }} }})",
                      name_of(types.a), name_of(types.sum()), cast, is_left ? "w, z" : "z, w"),
          {{"a", a}, {"b", b}},
          {{"y", Array::filled(types.sum(), {size, size}, 1)}},
          {{"steps", 2}}};
      std::vector<double> expected(a.values.size(), 1);
      for (int step = 0; step < 2; ++step) {
        std::vector<double> z(b.values.begin() + std::ptrdiff_t{step} * size, b.values.end());
        z.resize(expected.size());
        std::vector<double> w(expected.size());
        for (int i = 0; i < size * size; ++i) {
          for (int k = 0; k < size; ++k)
            w[i] += a.values[i / size * size + k] * z[i % size * size + k];
          w[i] = std::fmod(w[i], 5);
        }
        const double *left = (is_left ? w : z).data(), *right = (is_left ? z : w).data();
        for (int i = 0; i < size * size; ++i) {
          for (int k = 0; k < size; ++k)
            expected[i] += left[i / size * size + k] * right[k * size + i % size];
        }
      }
      const Judge judge = [=](const Arrays& got) { return mismatch(got.at("y"), expected); };
      cases.push_back({fmt::format("{} on the {}", types.name(), is_left ? "left" : "right"),
                       [=](Kind) { return Problem{call, judge}; }});
    }
  }
  CHECK(failures_in(cases) == 0);
}

TEST_CASE("an f32 dot keeps its accuracy at any scale, and its infinities and NaN", "[dots]") {
  // Of an element's position and a normal sample.
  using Change = std::function<double(int, double)>;
  std::vector<Case> cases;
  const auto add = [&](const char* name, double error, const Change& of_a, const Change& of_b) {
    const auto make = [](const Change& change, unsigned seed) {
      Array x = Array::normal(DType::f32, {64, 64}, seed);
      for (int i = 0; i < 4096; ++i) x.values[i] = rounded(change(i, x.values[i]), DType::f32);
      return x;
    };
    cases.push_back({name, [=](Kind) {
                       return problem_of({single, 64, 64, 32, "NN"}, make(of_a, 1), make(of_b, 2),
                                         error);
                     }});
  };
  const auto times = [](double scale) { return [=](int, double x) { return x * scale; }; };
  const Change identity = [](int i, double) { return i % 65 == 0; };
  const Change mixed = [](int i, double x) { return std::ldexp(x, i * 37 % 121 - 60); };
  const Change wide = [](int i, double x) { return std::ldexp(x, i * 37 % 271 - 148); };
  const Change positive = [](int, double x) { return std::abs(x); };
  const Change special = [](int i, double x) {
    if (i % 499 == 0) return i % 3 == 0 ? std::nan("") : x * HUGE_VAL;
    return i % 7 == 0 ? 0 : i % 11 == 0 ? 0x1p-140 : std::round(4 * x);
  };
  add("every bit of the left", 0, wide, identity);
  add("every bit of the right", 0, identity, wide);
  add("like signs", 0x1p-20, positive, positive);
  add("subnormal by huge", 0x1p-21, times(0x1p-135), times(0x1p120));
  add("subnormal sums", 0x1p-21, times(0x1p-70), times(0x1p-70));
  add("the least that is split", 0x1p-21, times(0x1p-47), times(0x1p-47));
  add("the most that is split", 0x1p-21, times(0x1p47), times(0x1p47));
  add("mixed magnitudes", 0x1p-20, mixed, mixed);
  add("infinities and NaN", 0x1p-21, special, special);
  add(
      "the largest f32", 0, [](int, double x) { return std::copysign(0x1.fffffep127, x); },
      identity);
  add(
      "overflow", 0, [](int, double) { return 0x1p100; },
      [](int i, double) { return i % 2 == 0 ? 0x1p25 : -0x1p20; });
  CHECK(failures_in(cases) == 0);
}

TEST_CASE("each type of factor gets its own instruction", "[dots][no-device]") {
  const auto chosen = [](const Product& product, int sm) {
    return Scheduled(product.text(), sm).report().dots.at(0);
  };
  CHECK_THAT(chosen({int8}, 90), contains("by wgmma, 4 x 1"));
  CHECK_THAT(chosen({int8}, 86), contains("by mma.sync, 4 x 1"));
  CHECK_THAT(chosen({e4m3}, 90), contains("by wgmma in sums of 128"));
  CHECK_THAT(chosen({e4m3}, 86), contains("by mma.sync, 4 x 1 warps, left from registers"));
  CHECK_THAT(chosen({tf32}, 90), contains("by wgmma in TF32"));
  CHECK_THAT(chosen({tf32}, 86), contains("by mma.sync in TF32"));
  CHECK_THAT(chosen({single, 128, 256, 32}, 90), contains("by mma.sync on bf16 parts, 2 x 4"));
  CHECK_THAT(chosen({single, 64, 64, 24}, 90), contains("by fma"));

  const auto remarks = [](const Product& product) { return Scheduled(product.text()).remarks(); };
  for (const Types& types : {int8, e4m3, tf32, single}) CHECK(remarks({types}).empty());
  CHECK_THAT(remarks({e4m3, 64, 64, 64, "NN"}), contains("is transposed through registers"));
  CHECK_THAT(remarks({single, 64, 64, 24}), contains("uses no tensor cores"));
}

TEST_CASE("block scales ride on the addition that an FP8 dot needs anyway", "[dots][no-device]") {
  const Product scaled{e4m3, 128, 128, 128, "NT", "", "* f32(r + step) * f32(step)"};
  CHECK(Scheduled(scaled.text()).outline("mma_start mma_wait fma") ==
        "consumers { for { mma_start mma_wait:0 } }");
}

TEST_CASE("a dot refuses factors of different kinds, and the wrong sum", "[dots][no-device]") {
  const auto parse = [](std::string_view dot) {
    return reference_runtime().parse(fmt::format(
        "kernel f<T: i8 | f16>(a: T[n, n], y: out f32[n, n]) {{ grid p in 1 {{\n"
        "  let r, c = row_index(8), column_index(8); let t = a[r, c]; y[r, c] = f32({}) }} }}",
        dot));
  };
  CHECK_THROWS_WITH(parse("dot(i8(t), f8e4m3(t))"),
                    contains("needs one type, but got i8 and f8e4m3"));
  CHECK_THROWS_WITH(parse("dot(t, t)"), contains("its factors may be either"));
  CHECK_THROWS_WITH(parse("dot(i16(t), i16(t))"), contains("but got i16"));
  CHECK_THROWS_WITH(parse("dot(i8(t), u8(t), f32(t))"), contains("what 'dot' adds to must be i32"));
}

}  // namespace
}  // namespace kiln::test::dots_test
