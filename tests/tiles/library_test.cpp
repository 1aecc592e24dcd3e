// The library's other tiled kernels, against f64.
#include <fmt/format.h>

#include <cmath>
#include <numbers>

#include "tests/support/catch.hpp"
#include "tests/tiles/harness.hpp"

namespace kiln::test::library_test {
namespace {

using Kind = Backend::Kind;

constexpr std::array dtypes{DType::f16, DType::bf16, DType::f32};

/// Allows one rounding to the output's type, on top of what arithmetic in f32 loses.
Judge rounded_once(std::vector<double> expected, double absolute) {
  return [expected = std::move(expected), absolute](const Arrays& got) {
    const Array& output = got.begin()->second;
    double rounding = 0;
    if (output.dtype != DType::f32) rounding = output.dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
    return mismatch(output, expected, absolute, rounding + 1e-5);
  };
}

double activate(double x, int activation) {
  const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  return std::array{x, std::max(x, 0.0), x * (1 + std::tanh(inner)) / 2,
                    x / (1 + std::exp(-x))}[activation];
}

struct Product {
  std::int64_t m, k, n;
  Layout a, b;
  bool has_bias;
  int activation;
};

Problem matmul_problem(DType dtype, const Product& p) {
  Call call{"matmul",
            {{"a", Array::normal(dtype, {p.m, p.k}, 1).in(p.a)},
             {"b", Array::normal(dtype, {p.k, p.n}, 2).in(p.b)}},
            {{"c", Array::filled(dtype, {p.m, p.n}, NAN).in(p.a)}},
            {{"activation", p.activation}}};
  if (p.has_bias) call.inputs["bias"] = Array::normal(dtype, {p.n}, 3);
  const double* a = call.inputs["a"].values.data();
  const double* b = call.inputs["b"].values.data();
  const std::vector<double> bias = p.has_bias ? call.inputs["bias"].values : std::vector(p.n, 0.0);
  std::vector<double> c;
  for (std::int64_t i = 0; i < p.m; ++i) {
    for (std::int64_t j = 0; j < p.n; ++j) {
      double sum = bias[j];
      for (std::int64_t k = 0; k < p.k; ++k) sum += a[i * p.k + k] * b[k * p.n + j];
      c.push_back(activate(sum, p.activation));
    }
  }
  return {std::move(call), rounded_once(std::move(c), 4e-7 * static_cast<double>(p.k + 1))};
}

Case matmul_case(DType dtype, const Product& product) {
  return {fmt::format("matmul {} {}x{}x{}", name_of(dtype), product.m, product.k, product.n),
          [=](Kind kind) {
            Product p = product;
            const std::int64_t most = kind == Kind::interpreter ? 72 : 328;
            for (std::int64_t* size : {&p.m, &p.n}) {
              if (kind != Kind::gpu) *size = std::min(*size, most);
            }
            return matmul_problem(dtype, p);
          }};
}

TEST_CASE("matmul is right at ragged sizes, in any layout, with each activation", "[memcheck]") {
  using enum Layout;
  std::vector<Case> cases;
  for (const DType dtype : dtypes) {
    for (const Product& product : {Product{130, 200, 264, dense, dense, true, 1},
                                   Product{67, 129, 35, misaligned, misaligned, true, 2},
                                   Product{200, 72, 136, sliced, transposed, false, 3},
                                   Product{1, 0, 5, transposed, dense, true, 0}}) {
      cases.push_back(matmul_case(dtype, product));
    }
  }
  CHECK(failures_in(cases) == 0);
}

TEST_CASE("matmul is right over many programs, and over a long sum", "[slow]") {
  using enum Layout;
  CHECK(failures_in({matmul_case(DType::bf16, {2200, 72, 2056, dense, dense, false, 0}),
                     matmul_case(DType::bf16, {128, 1096, 256, dense, dense, false, 0})}) == 0);
}

template <typename Maker>
std::vector<Case> row_cases(const char* kernel, const Maker& make) {
  std::vector<Case> cases;
  for (const DType dtype : dtypes) {
    for (const std::int64_t columns : {1, 77, 1024, 3000}) {
      cases.push_back({fmt::format("{} {} {}", kernel, name_of(dtype), columns), [=](Kind) {
                         const Layout layout = columns == 3000 ? Layout::sliced : Layout::dense;
                         return make(
                             Call{kernel,
                                  {{"x", Array::normal(dtype, {5, columns}, 1).in(layout)}},
                                  {{"y", Array::filled(dtype, {5, columns}, NAN).in(layout)}}},
                             columns);
                       }});
    }
  }
  return cases;
}

TEST_CASE("softmax is right for large values, and gives 0 for a row of -inf", "[memcheck]") {
  const auto make = [](Call call, std::int64_t columns) {
    Array& x = call.inputs["x"];
    std::fill_n(x.values.begin(), columns + columns / 2, -HUGE_VAL);
    for (auto it = x.values.end() - columns; it != x.values.end(); ++it) {
      *it = rounded(*it + 200, x.dtype);
    }
    std::vector<double> y(x.values.size());
    for (std::int64_t first = columns; first < std::ssize(y); first += columns) {
      double total = 0;
      for (std::int64_t i = first; i < first + columns; ++i) total += std::exp(x.values[i]);
      for (std::int64_t i = first; i < first + columns; ++i) y[i] = std::exp(x.values[i]) / total;
    }
    return Problem{std::move(call), rounded_once(y, 0x1p-25)};
  };
  CHECK(failures_in(row_cases("softmax", make)) == 0);
}

TEST_CASE("rms_norm is right with and without a weight", "[memcheck]") {
  const auto make = [](Call call, std::int64_t columns) {
    std::vector weight(columns, 1.0);
    if (columns > 77) {
      weight = (call.inputs["weight"] = Array::normal(DType::f32, {columns}, 2)).values;
    }
    call.scalars["eps"] = 0.25;
    std::vector<double> y = call.inputs["x"].values;
    for (std::int64_t first = 0; first < std::ssize(y); first += columns) {
      double squares = 0;
      for (std::int64_t i = 0; i < columns; ++i) squares += y[first + i] * y[first + i];
      const double root = std::sqrt(squares / static_cast<double>(columns) + 0.25);
      for (std::int64_t i = 0; i < columns; ++i) y[first + i] *= weight[i] / root;
    }
    return Problem{std::move(call), rounded_once(y, 0x1p-25)};
  };
  CHECK(failures_in(row_cases("rms_norm", make)) == 0);
}

}  // namespace
}  // namespace kiln::test::library_test
