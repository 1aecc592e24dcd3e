// KILN_MATH_SAMPLES sets the size of each sweep, and prints the worst errors that were found.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numbers>
#include <random>

#include "src/runtime/inspect.hpp"
#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::accuracy_test {
namespace {

using Real = long double;

struct Function {
  const char* call;
  Real (*exact)(Real x, Real y);
  /// The bound in docs/numerics.md.
  double ulps;
};

#define KILN_LIBM(name, ulps) {#name "(x)", [](Real x, Real) { return std::name(x); }, ulps}
constexpr Function functions[] = {
    KILN_LIBM(exp, 1),
    KILN_LIBM(exp2, 1.25),
    KILN_LIBM(expm1, 1.75),
    KILN_LIBM(log, 1.25),
    KILN_LIBM(log2, 1.25),
    KILN_LIBM(log1p, 1.25),
    KILN_LIBM(tanh, 2.5),
    KILN_LIBM(erf, 1.25),
    KILN_LIBM(sin, 1.75),
    KILN_LIBM(cos, 1.75),
    {"pow(x, y)", [](Real x, Real y) { return std::pow(x, y); }, 1},
    {"sigmoid(x)", [](Real x, Real) { return 1 / (1 + std::exp(-x)); }, 2.75},
    {"rsqrt(x)", [](Real x, Real) { return 1 / std::sqrt(x); }, 1.5},
    {"copysign(x, y)", [](Real x, Real y) { return std::copysign(x, y); }, 0},
};
#undef KILN_LIBM

template <typename T>
constexpr DType dtype_of = sizeof(T) == 4 ? DType::f32 : DType::f64;
template <typename T>
using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
template <typename T>
constexpr T largest_small_angle = sizeof(T) == 4 ? 0x1p20 : 0x1p48;
/// Of all the values of T, the one whose reduction cancels the most bits.
template <typename T>
constexpr T nearest_to_quarter_turn =
    static_cast<T>(sizeof(T) == 4 ? 16367173 * 0x1p72 : 6381956970095103 * 0x1p797);

std::string kernel_text(const Function& function) {
  return fmt::format(
      "kernel sweep<T: f32 | f64>(xs: T[*n], ys: T[*n], results: out T[*n]) {{"
      "  each i in n {{ let x, y = xs[i], ys[i]; results[i] = {} }} }}",
      function.call);
}

template <typename T>
class Sweep {
 public:
  explicit Sweep(std::size_t size) {
    add_special_pairs();
    while (xs.size() < size) {
      xs.push_back(random_x());
      ys.push_back(random_exponent(xs.back()));
    }
  }

  std::vector<T> run(const Function& function, const Backend& backend, std::size_t count) const {
    const Memory x = backend.upload(xs);
    const Memory y = backend.upload(ys);
    const Memory results = backend.zeros<T>(count);
    const std::vector shape{static_cast<std::int64_t>(count)};
    backend.runtime().parse(kernel_text(function))(
        {x.tensor(dtype_of<T>, shape), y.tensor(dtype_of<T>, shape), results.tensor(dtype_of<T>)});
    return results.download<T>();
  }

  std::vector<T> xs, ys;

 private:
  using Limits = std::numeric_limits<T>;

  void add_special_pairs() {
    std::vector<T> special{0,
                           0.5,
                           1,
                           2,
                           2.5,
                           3,
                           Limits::denorm_min(),
                           Limits::min(),
                           Limits::max(),
                           Limits::infinity(),
                           Limits::quiet_NaN(),
                           largest_small_angle<T>,
                           largest_small_angle<T> + 1,
                           nearest_to_quarter_turn<T>,
                           1 / Limits::epsilon() + 1,
                           std::log(Limits::max()),
                           Limits::max_exponent};
    for (const T value : std::vector(special)) special.push_back(std::nextafter(value, T{0}));
    for (const T value : std::vector(special)) special.push_back(-value);
    for (const T x : special) {
      xs.insert(xs.end(), special.size(), x);
      ys.insert(ys.end(), special.begin(), special.end());
    }
  }

  Real between(Real low, Real high) {
    return low + (high - low) * std::ldexp(Real(random_()), -64);
  }

  T random_x() {
    const Real scale = std::exp2(between(0, Limits::digits));
    switch (random_() % 7) {
      case 0: return std::bit_cast<T>(static_cast<Bits<T>>(random_()));
      case 1: return between(-2, 2);
      case 2: return between(-8, 8);
      case 3: return between(-1.2, 1.2) * Limits::max_exponent;
      case 4: return between(-1, 1) / scale;
      case 5: return 1 + between(-1, 1) / scale;
      default: return std::round(between(-1, 1) * scale) * std::numbers::pi_v<Real> / 2;
    }
  }

  /// Spreads x^y over the whole range of T.
  T random_exponent(T x) {
    const Real y = between(-1.2, 1.05) * Limits::max_exponent / std::log2(std::abs(Real{x}));
    return x < 0 ? std::round(y) : y;
  }

  std::mt19937_64 random_;
};

/// A NaN, an exact infinity and the sign of a zero are right or infinitely wrong.
template <typename T>
double ulps_between(T result, Real exact) {
  using Limits = std::numeric_limits<T>;
  constexpr double wrong = std::numeric_limits<double>::infinity();
  if (std::isnan(result) || std::isnan(exact))
    return std::isnan(result) == std::isnan(exact) ? 0 : wrong;
  if (std::signbit(result) != std::signbit(exact)) return wrong;
  if (std::isinf(exact) || exact == 0) return result == exact ? 0 : wrong;
  const Real overflow = std::ldexp(Real{1}, Limits::max_exponent);
  const auto size_of = [&](Real value) { return std::min(std::abs(value), overflow); };
  const int exponent =
      std::clamp(std::ilogb(exact) + 1, Limits::min_exponent, Limits::max_exponent);
  return std::ldexp(std::abs(size_of(result) - size_of(exact)), Limits::digits - exponent);
}

template <typename T>
void check_error(const Function& function, const Sweep<T>& sweep, const std::vector<T>& results) {
  double worst = -1;
  std::string where;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const T x = sweep.xs[i];
    const double error = ulps_between(results[i], function.exact(x, sweep.ys[i]));
    if (error <= worst) continue;
    worst = error;
    where = fmt::format("x = {}, y = {}, giving {}", x, sweep.ys[i], results[i]);
  }
  if (std::getenv("KILN_MATH_SAMPLES") != nullptr) {
    fmt::print("{} {}: {:.2f} ulp at {}\n", name_of(dtype_of<T>), function.call, worst, where);
  }
  INFO(where);
  CHECK(worst <= function.ulps);
}

template <typename T>
void check_functions() {
  constexpr std::size_t interpreted = 20'000;
  const char* samples = std::getenv("KILN_MATH_SAMPLES");
  const Sweep<T> sweep(samples != nullptr ? std::stoul(samples) : 200'000);
  const Backend cpu(Backend::Kind::cpu);
  const std::vector<Backend> backends = Backend::all();
  for (const Function& function : functions) {
    INFO(function.call);
    const std::vector<T> reference = sweep.run(function, cpu, sweep.xs.size());
    check_error(function, sweep, reference);
    for (const Backend& backend : backends) {
      if (backend.kind() == Backend::Kind::cpu) continue;
      const bool is_slow = backend.kind() == Backend::Kind::interpreter;
      const std::vector<T> results = sweep.run(
          function, backend, is_slow ? std::min(interpreted, reference.size()) : reference.size());
      const auto is_same = [](T a, T b) {
        return std::bit_cast<Bits<T>>(a) == std::bit_cast<Bits<T>>(b) ||
               (std::isnan(a) && std::isnan(b));
      };
      const std::size_t agreeing =
          std::mismatch(results.begin(), results.end(), reference.begin(), is_same).first -
          results.begin();
      INFO(backend.name());
      CHECK(agreeing == results.size());
    }
  }
}

TEST_CASE("f32 functions keep their error bounds, with equal bits everywhere") {
  check_functions<float>();
}

TEST_CASE("f64 functions keep their error bounds, with equal bits everywhere") {
  check_functions<double>();
}

TEST_CASE("f32 functions compile to code with no f64, which branches only for large angles") {
  const Backend backend(Backend::Kind::cpu);
  const Tensor tensor(nullptr, DType::f32, {8});
  for (const Function& function : functions) {
    const auto stages = runtime::dump_stages(backend.runtime().parse(kernel_text(function)),
                                             std::vector<Argument>(3, tensor), "cpu", "optimized");
    const runtime::StageDump& optimized = stages.back();
    REQUIRE(optimized.name == "optimized");
    const std::string body = optimized.text.substr(optimized.text.find("each"));
    CHECK_THAT(body, contains("stream_write") && !contains("f64"));
    // Only the reduction of large angles multiplies integers.
    const std::size_t reduction = body.find("multiply_high");
    if (reduction == std::string::npos) {
      CHECK_THAT(body, !contains("if "));
    } else {
      CHECK(body.find("if ") < reduction);
      CHECK_THAT(body.substr(body.rfind('\n', reduction)), Catch::Matchers::StartsWith("\n      "));
    }
  }
}

}  // namespace
}  // namespace kiln::test::accuracy_test
