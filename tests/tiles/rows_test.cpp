// Rows of every length and alignment: the layouts that hold them, and the library's kernels against
// f64. The harness checks the bytes around each output.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "tests/support/catch.hpp"
#include "tests/tiles/harness.hpp"
#include "tests/tiles/scheduling.hpp"

namespace kiln::test::rows_test {
namespace {

using Kind = Backend::Kind;
using enum Layout;
using enum DType;

constexpr double eps = 0.25;

struct Rows {
  DType dtype;
  std::int64_t rows, columns;
  Layout layout = dense;
  /// Where the output's differs from the input's.
  bool has_dense_output = false;

  [[nodiscard]] Array normal(unsigned seed) const {
    return Array::normal(dtype, {rows, columns}, seed).in(layout);
  }
  [[nodiscard]] Array unwritten() const {
    return Array::filled(dtype, {rows, columns}, NAN).in(has_dense_output ? dense : layout);
  }
  [[nodiscard]] std::string name(std::string_view kernel) const {
    return fmt::format("{} {} {}x{}, layout {}", kernel, name_of(dtype), rows, columns,
                       static_cast<int>(layout));
  }
};

/// One of each kind of class, with a last program that is not full.
const std::vector<Rows> samples{{bf16, 515, 7},
                                {f16, 35, 128},
                                {bf16, 9, 769, misaligned, true},
                                {f32, 5, 1001},
                                {bf16, 3, 5120, sliced},
                                {f16, 3, 3000, transposed},
                                {bf16, 3, 16385},
                                {bf16, 2, 196609, misaligned}};

/// The shortest and the longest row of each class. Only the longest is aligned.
std::vector<Rows> edges() {
  std::vector<Rows> all{{f32, 3, 1}, {f32, 2, 131072}, {f32, 2, 50257}, {f32, 1, 1000000}};
  std::int64_t shorter = 0;
  for (const std::int64_t width :
       {8,     32,    64,    128,   256,   512,   1024,  2048,  4096,   6144,   8192,
        12288, 16384, 24576, 32768, 49152, 57344, 65536, 98304, 131072, 163840, 196608}) {
    const std::int64_t rows = 4096 / width + 2;
    all.push_back({bf16, rows, shorter + 1, misaligned});
    all.push_back({bf16, rows, shorter = width});
  }
  return all;
}

/// Allows one rounding to the output's type, on top of what arithmetic in f32 loses.
std::string judge(const Array& got, const std::vector<double>& expected, double absolute = 0) {
  double rounding = 0;
  if (got.dtype != f32) rounding = got.dtype == f16 ? 0x1p-11 : 0x1p-8;
  return mismatch(got, expected, absolute + (got.dtype == f16 ? 0x1p-25 : 0), rounding + 1e-5);
}

/// Calls `visit(first, end)` for each row.
template <typename Visitor>
void for_rows(const Rows& size, const Visitor& visit) {
  for (std::int64_t row = 0; row < size.rows; ++row)
    visit(row * size.columns, (row + 1) * size.columns);
}

/// Half of the first row is -inf, as is all of the second of three or more. The last is far below
/// 0, which shows if what lies past its end counts.
Array scores(const Rows& size) {
  Array x = size.normal(1);
  std::fill_n(x.values.begin(), size.columns / 2, -HUGE_VAL);
  if (size.rows > 2) std::fill_n(x.values.begin() + size.columns, size.columns, -HUGE_VAL);
  for (auto it = x.values.end() - size.columns; it != x.values.end(); ++it)
    *it = rounded(*it - 200, x.dtype);
  return x;
}

std::vector<double> softmax_of(const Rows& size, std::vector<double> y) {
  for_rows(size, [&](std::int64_t first, std::int64_t end) {
    double total = 0;
    for (std::int64_t i = first; i < end; ++i) total += y[i] = std::exp(y[i]);
    for (std::int64_t i = first; i < end && total > 0; ++i) y[i] /= total;
  });
  return y;
}

/// The squares of the first row overflow f32, if its type lets them.
Array activations(const Rows& size) {
  Array x = size.normal(1);
  for (std::int64_t i = size.columns / 2; i < size.columns && size.dtype != f16; ++i)
    x.values[i] *= 0x1p70;
  return x;
}

double root_of(const Array& x, std::int64_t first, std::int64_t end) {
  double squares = 0;
  for (std::int64_t i = first; i < end; ++i) squares += x.values[i] * x.values[i];
  return std::sqrt(squares / static_cast<double>(end - first) + eps);
}

Array weights(const Rows& size) {
  return Array::normal(size.columns % 3 == 1 ? f32 : size.dtype, {size.columns}, 2);
}

Problem softmax(const Rows& size) {
  const Array x = scores(size);
  return {{"softmax", {{"x", x}}, {{"y", size.unwritten()}}},
          [y = softmax_of(size, x.values)](const Arrays& got) { return judge(got.at("y"), y); }};
}

Problem rms_norm(const Rows& size) {
  const Array x = activations(size);
  const Array weight = weights(size);
  std::vector<double> y = x.values;
  for_rows(size, [&](std::int64_t first, std::int64_t end) {
    const double root = root_of(x, first, end);
    for (std::int64_t i = first; i < end; ++i) y[i] *= weight.values[i - first] / root;
  });
  return {{"rms_norm", {{"x", x}, {"weight", weight}}, {{"y", size.unwritten()}}, {{"eps", eps}}},
          [=](const Arrays& got) { return judge(got.at("y"), y); }};
}

Problem softmax_gradient(const Rows& size) {
  const Array x = scores(size);
  const Array seed = size.normal(3);
  std::vector<double> gradient = softmax_of(size, x.values);
  const double largest = std::ranges::max(gradient);
  for_rows(size, [&](std::int64_t first, std::int64_t end) {
    double mean = 0;
    for (std::int64_t i = first; i < end; ++i) mean += gradient[i] * seed.values[i];
    for (std::int64_t i = first; i < end; ++i) gradient[i] *= seed.values[i] - mean;
  });
  return {{"import softmax kernel g = derivative(softmax)",
           {{"x", x}, {"grad_y", seed}},
           {{"grad_x", size.unwritten()}}},
          [=](const Arrays& got) { return judge(got.at("grad_x"), gradient, 2e-6 * largest); }};
}

Problem rms_norm_gradient(const Rows& size) {
  const Array x = activations(size);
  const Array weight = weights(size);
  const Array seed = size.normal(3);
  std::vector<double> of_x(x.values.size());
  std::vector<double> of_weight(size.columns);
  for_rows(size, [&](std::int64_t first, std::int64_t end) {
    const double root = root_of(x, first, end);
    double mean = 0;
    for (std::int64_t i = first; i < end; ++i) {
      of_weight[i - first] += seed.values[i] * x.values[i] / root;
      of_x[i] = seed.values[i] * weight.values[i - first] / root;
      mean += of_x[i] * x.values[i] / root / static_cast<double>(size.columns);
    }
    for (std::int64_t i = first; i < end; ++i) of_x[i] -= mean * x.values[i] / root;
  });
  return {{"import rms_norm kernel g = derivative(rms_norm)",
           {{"x", x}, {"weight", weight}, {"grad_y", seed}},
           {{"grad_x", size.unwritten()},
            {"grad_weight", Array::filled(weight.dtype, weight.shape, NAN)}},
           {{"eps", eps}}},
          [=](const Arrays& got) {
            return judge(got.at("grad_x"), of_x, 1e-5) +
                   judge(got.at("grad_weight"), of_weight, 1e-4);
          },
          "grad_weight"};
}

int failures_of(std::string_view kernel, Problem (*make)(const Rows&),
                const std::vector<Rows>& sizes) {
  std::vector<Case> cases;
  cases.reserve(sizes.size());
  for (const Rows& size : sizes)
    cases.push_back({size.name(kernel), [=](Kind) { return make(size); }});
  return failures_in(cases);
}

TEST_CASE("softmax is right in each kind of class, and gives 0 for a row of -inf", "[rows]") {
  CHECK(failures_of("softmax", softmax, samples) == 0);
}

TEST_CASE("rms_norm is right in each kind of class, also where squares overflow", "[rows]") {
  CHECK(failures_of("rms_norm", rms_norm, samples) == 0);
}

TEST_CASE("the gradients of softmax and rms_norm are right in each kind of class", "[rows][slow]") {
  CHECK(failures_of("softmax's gradient", softmax_gradient, samples) == 0);
  CHECK(failures_of("rms_norm's gradients", rms_norm_gradient, samples) == 0);
}

TEST_CASE("softmax and rms_norm are right at both edges of every class", "[rows][slow]") {
  CHECK(failures_of("softmax", softmax, edges()) == 0);
  CHECK(failures_of("rms_norm", rms_norm, edges()) == 0);
}

TEST_CASE("the gradients are right in the largest clusters", "[rows][slow]") {
  const std::vector<Rows> sizes{{bf16, 2, 50257}, {bf16, 2, 131072}, {bf16, 2, 151936}};
  CHECK(failures_of("softmax's gradient", softmax_gradient, sizes) == 0);
  CHECK(failures_of("rms_norm's gradients", rms_norm_gradient, sizes) == 0);
}

TEST_CASE("unaligned rows are read and written from any start, up to any end", "[rows]") {
  const std::string text = R"(
      kernel k<T: number, U: number>(x: T[m, n], y: inout U[m, n]) {
        grid row in m, j in ceil_div(i32(n), 1536) schedule warps = 2 {
          let column = j * 1536 + column_index(1536)
          y[row, column where column < i32(n) - row] += U(x[row, column + (row - 9)])
        }
      })";
  std::vector<Case> cases;
  for (const auto& types : {std::pair(bf16, bf16), std::pair(i8, i8), std::pair(f16, f32),
                            std::pair(u8, i16), std::pair(f32, f32)}) {
    constexpr std::int64_t rows = 19, columns = 2315;
    const Array x = Array::integers(types.first, {rows, columns}, 1, 50, 1).in(misaligned);
    const Array y = Array::integers(types.second, {rows, columns}, 1, 50, 2);
    std::vector<double> sums = y.values;
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t column = 0; column < columns - row; ++column) {
        const std::int64_t from = column + row - 9;
        if (0 <= from && from < columns)
          sums[row * columns + column] += x.values[row * columns + from];
      }
    }
    const Judge is_exact = [=](const Arrays& got) { return mismatch(got.at("y"), sums); };
    cases.push_back({fmt::format("{} to {}", name_of(types.first), name_of(types.second)),
                     [=](Kind) { return Problem{{text, {{"x", x}}, {{"y", y}}}, is_exact}; }});
  }
  CHECK(failures_in(cases) == 0);
}

TEST_CASE("the blocks of a cluster reduce in a loop, and see each other's stores", "[rows]") {
  const std::string text = R"(
      kernel k<T: i16 | f32 | f64>(x: inout T[m, n]) {
        grid row in m schedule blocks = 4, warps = 2 {
          let c = column_index(2048)
          var values = x[row, c]
          for step in 0..5 { values = row_max(values) - values + T(step) }
          x[row, c] = values
          x[row, c] = x[row, 2047 - c]
        }
      })";
  std::vector<Case> cases;
  for (const DType dtype : {f32, f64, i16}) {
    const Array x = Array::integers(dtype, {3, 2048}, 0, 20000, 1);
    std::vector<double> expected = x.values;
    for (auto row = expected.begin(); row != expected.end(); row += 2048) {
      for (int step = 0; step < 5; ++step) {
        const double highest = *std::max_element(row, row + 2048);
        std::transform(row, row + 2048, row, [&](double v) { return highest - v + step; });
      }
      std::reverse(row, row + 2048);
    }
    const Judge is_exact = [=](const Arrays& got) { return mismatch(got.at("x"), expected); };
    cases.push_back({std::string(name_of(dtype)),
                     [=](Kind) { return Problem{{text, {}, {{"x", x}}}, is_exact}; }});
  }
  CHECK(failures_in(cases) == 0);
}

std::string on_tile(int rows, int columns, const std::string& line) {
  return fmt::format(R"(kernel k(x: bf16[m, n], y: out bf16[m, n], start: i32) {{
    grid p in m {{ let r, c = p * {0} + row_index({0}), column_index({1}); {2} }} }})",
                     rows, columns, line);
}

const std::string centre = "let v = f32(x[r, c]); y[r, c] = bf16(v - row_sum(v))";

TEST_CASE("a row that is reduced stays in one warp if there are rows for all", "[no-device]") {
  const Scheduled four(on_tile(4, 1024, centre));
  CHECK(four.report().layouts == std::vector<std::string>{"blocked, 4 x 32 threads, vectors of 8"});
  CHECK(four.grid().shared_bytes == 0);
}

TEST_CASE("a long row is spread over a cluster, where there are clusters", "[no-device]") {
  CHECK(Scheduled(on_tile(1, 16384, centre)).grid().blocks == 1);
  CHECK(Scheduled(on_tile(1, 65536, centre), 86).grid().blocks == 1);
  const Scheduled spread(on_tile(1, 65536, centre));
  CHECK(spread.report().roles.at(0) == "consumers: 32 warps in a cluster of 8 blocks");
  CHECK(spread.report().threads == 128);

  const Scheduled sliced(on_tile(1, 32768, "y[r, c] = x[r, c][0, 32767 - c]"));
  CHECK(sliced.grid().blocks == 1);
  CHECK(sliced.remarks() ==
        "2: each program runs on one block, and not 4: a tile passes through shared memory\n");
}

TEST_CASE("a long row that starts anywhere is moved in runs, if its mask is a range",
          "[no-device]") {
  const Scheduled shifted(on_tile(1, 4096, "y[r, c] = x[r, start + c where c < start]"));
  CHECK(shifted.report().layouts.at(0) == "blocked, 1 x 128 threads, vectors of 8 in runs of 4");
  CHECK(shifted.remarks() == "");
  for (const char* line : {"y[r, c] = x[r, start + c where c != start]", "y[r, c] = x[r, i8(c)]"}) {
    CHECK_THAT(Scheduled(on_tile(1, 4096, line)).remarks(),
               contains("'x' is loaded an element at a time"));
  }
}

TEST_CASE("a row of 32-bit elements gets a remark only if it is not shifted", "[no-device]") {
  const auto remarks = [](std::string_view value) {
    return Scheduled(fmt::format(R"(kernel k(x: bf16[n], w: f32[n], y: out f32[n], start: i32) {{
      grid p in 1 {{ let c = column_index(4096); y[c] = {} }} }})",
                                 value))
        .remarks();
  };
  CHECK(remarks("f32(x[start + c]) * w[start + c]") == "");
  CHECK_THAT(remarks("w[start + c]"), contains("'w' is loaded an element at a time"));
}

}  // namespace
}  // namespace kiln::test::rows_test
