#include <cmath>

#include "tests/language/examples.hpp"

namespace kiln::test::scans_test {
namespace {

/// A row or a column, and what the kernel should make of it.
using Oracle = std::function<Values(const Values&)>;

/// In `body`, AXIS stands for "row" or "column". It sets `u` from the tile `t`, and `i` counts
/// along the axis.
Problem problem_of(std::string body, bool along_rows, const Array& x, const Oracle& oracle,
                   double tolerance = 0) {
  const std::string axis = along_rows ? "row" : "column";
  for (std::size_t at = 0; (at = body.find("AXIS")) != std::string::npos;)
    body.replace(at, 4, axis);
  const auto rows = static_cast<int>(x.shape[0]);
  const auto columns = static_cast<int>(x.shape[1]);
  Values y(x.values.size());
  for (int line = 0; line < (along_rows ? rows : columns); ++line) {
    const auto at = [&](int i) { return along_rows ? line * columns + i : i * columns + line; };
    Values in(along_rows ? columns : rows);
    for (int i = 0; i < std::ssize(in); ++i) in[i] = x.values[at(i)];
    const Values out = oracle(in);
    for (int i = 0; i < std::ssize(in); ++i) y[at(i)] = out[out.size() == 1 ? 0 : i];
  }
  return {{fmt::format("kernel f(x: {0}[const m, const n], y: out {0}[m, n]) {{ grid p in 1 {{\n"
                       "let r, c = row_index(m), column_index(n) let t, i = x[r, c], {1}\n"
                       "{2}\ny[r, c] = {0}(u) }} }}",
                       name_of(x.dtype), along_rows ? "c" : "r", body),
           {{"x", x}},
           {{"y", Array::filled(x.dtype, x.shape, 0)}}},
          expecting({{"y", y}}, tolerance)};
}

/// x -> a * x + b modulo 251. To compose them is associative, but does not commute.
constexpr const char* maps = R"(let maps = {a = t, b = i % 7}
  let then = fn(f, g) => {a = f.a * g.a % 251, b = (f.b * g.a + g.b) % 251}
)";

Values composed(const Values& factors) {
  Values offsets;
  int b = 0;
  for (int i = 0; i < std::ssize(factors); ++i)
    offsets.push_back(b = (b * static_cast<int>(factors[i]) + i % 7) % 251);
  return offsets;
}

TEST_CASE("reduce and scan keep the order of their operands, on records of any size") {
  std::map<std::string, Problem> problems;
  for (const Sizes& shape : {Sizes{1, 1}, {2, 3}, {16, 128}, {37, 21}, {1, 1100}}) {
    for (const bool along_rows : {true, false}) {
      if (!along_rows && shape[0] == 1) continue;
      problems[fmt::format("{} of {} x {}", along_rows ? "rows" : "columns", shape[0], shape[1])] =
          problem_of(
              maps +
                  std::string("let u = AXIS_scan(maps, then).b + 1000 * AXIS_reduce(maps, then).b"),
              along_rows, Array::integers(DType::i32, shape, 1, 250, 1), [](const Values& line) {
                Values all = composed(line);
                const double last = all.back();
                for (double& each : all) each += 1000 * last;
                return all;
              });
    }
  }
  check_everywhere(problems);
}

TEST_CASE("a cumulative sum adds up to each element") {
  const auto sums = [](Values line) {
    for (std::size_t i = 1; i < line.size(); ++i) line[i] += line[i - 1];
    return line;
  };
  const Array x = Array::normal(DType::f64, {9, 40}, 1);
  check_everywhere({{"rows", problem_of("let u = AXIS_cumsum(t)", true, x, sums, 1e-13)},
                    {"columns", problem_of("let u = AXIS_cumsum(t)", false, x, sums, 1e-13)}});
}

TEST_CASE("argmax and argmin give the first NaN, or else the first extreme") {
  Array x = Array::integers(DType::f16, {11, 29}, -4, 4, 1);
  for (const int at : {5, 20, 29 * 3, 29 * 4 + 28, 29 * 7 + 5}) x.values[at] = std::nan("");
  std::fill_n(x.values.begin() + 29 * 9, 29, -HUGE_VAL);
  const auto oracle = [](const Values& line) {
    const auto nan = std::ranges::find_if(line, [](double v) { return std::isnan(v); });
    const auto index = [&](auto extreme) {
      return (nan != line.end() ? nan : extreme) - line.begin();
    };
    return Values{static_cast<double>(32 * index(std::ranges::max_element(line)) +
                                      index(std::ranges::min_element(line)))};
  };
  const std::string body = "let u = 32 * AXIS_argmax(t) + AXIS_argmin(t)";
  check_everywhere({{"rows", problem_of(body, true, x, oracle)},
                    {"columns", problem_of(body, false, x, oracle)}});
}

TEST_CASE("a variance is accurate far from 0, and leaves out what is not kept") {
  Array x = Array::normal(DType::f32, {12, 50}, 1);
  for (double& value : x.values) value = rounded(value + 3000, DType::f32);
  const auto oracle = [](const Values& line) {
    double count = 0;
    double sum = 0;
    double squares = 0;
    for (std::size_t i = 2; i < line.size(); ++i, ++count) sum += line[i];
    for (std::size_t i = 2; i < line.size(); ++i) squares += std::pow(line[i] - sum / count, 2);
    Values result(line.size(), squares / count);
    result[0] = sum / count - 3000;
    return result;
  };
  const std::string body = R"(let mean, variance = AXIS_mean_variance(select(i < 2, nan, t), i >= 2)
                              let u = select(i == 0, mean - 3000, variance))";
  const Problem rows = problem_of(body, true, x, oracle, 1e-3);
  check_everywhere({{"rows", rows}, {"columns", problem_of(body, false, x, oracle, 1e-3)}});
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  CHECK_THAT(compiled_for("sm_86", rows.call), !contains("bar.sync") && !contains(".local"));
}

TEST_CASE("a scan outside a grid is traced to its caller") {
  CHECK_THAT(error_of("each i in n { y[i] = row_cumsum(x[i]) }"),
             contains("needs a 'grid'") && contains("it is reached from <text>:2:1"));
}

}  // namespace
}  // namespace kiln::test::scans_test
