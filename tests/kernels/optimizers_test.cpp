#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "tests/kernels/fixture.hpp"

namespace kiln::test::optimizers_test {
namespace {

using enum DType;
using DTypes = std::array<DType, 4>;

/// Each of p, g, m and v is narrow in one of these while the others are not.
const std::vector<DTypes> mixtures{
    {f32, f32, f32, f32}, {bf16, bf16, bf16, bf16}, {bf16, f32, f16, f32}, {f64, f16, f32, bf16}};

struct State {
  Array p, g, m, v;

  State(const Backend& backend, const DTypes& dtypes)
      : p(backend, dtypes[0], sample(1)),
        g(backend, dtypes[1], sample(2)),
        m(backend, dtypes[2], sample(3)),
        v(backend, dtypes[3], sample(4, 0.25, 1)) {}

  [[nodiscard]] std::array<std::vector<std::byte>, 3> bytes() const {
    return {p.bytes(), m.bytes(), v.bytes()};
  }
};

struct Element {
  double p, g, m, v;
};

/// What arithmetic on terms near 1 may lose, and then half a step of the stored type, or a whole
/// one for 16-bit state, which takes either neighbour. A second rounding to 16 bits would exceed
/// it.
double tolerance(DType dtype, double exact, bool is_state) {
  if (dtype == f64) return 0x1p-46;
  int digits = 24;
  if (dtype != f32) digits = (dtype == bf16 ? 8 : 11) - (is_state ? 1 : 0);
  return 0x1p-22 + std::ldexp(1.0, std::ilogb(std::abs(exact) + 0x1p-22) - digits);
}

/// Runs `step` on every back end, and compares it with `rule` in f64 and with the interpreter's
/// bits.
template <typename Step, typename Rule>
void check_step(std::string_view name, const DTypes& dtypes, const Step& step, const Rule& rule) {
  std::array<std::vector<std::byte>, 3> reference;
  for (const Backend& backend : Backend::all()) {
    INFO(fmt::format("{}, p {}, g {}", backend.name(), name_of(dtypes[0]), name_of(dtypes[1])));
    const State state(backend, dtypes);
    const std::array before{state.p.values(), state.g.values(), state.m.values(), state.v.values()};
    const Kernel kernel = backend.runtime().kernel(name);
    step(kernel, state);
    const std::array after{state.p.values(), state.g.values(), state.m.values(), state.v.values()};
    std::array<int, 4> wrong{};
    for (std::size_t i = 0; i < sample_size; ++i) {
      Element element{before[0][i], before[1][i], before[2][i], before[3][i]};
      rule(element);
      const std::array exact{element.p, element.g, element.m, element.v};
      for (std::size_t k = 0; k < exact.size(); ++k) {
        const double allowed = tolerance(dtypes[k], exact[k], k >= 2);
        wrong[k] += std::abs(after[k][i] - exact[k]) <= allowed ? 0 : 1;
      }
    }
    CHECK(wrong == std::array<int, 4>{});

    for (int more = 0; more < 5; ++more) step(kernel, state);
    if (backend.kind() == Backend::Kind::interpreter) reference = state.bytes();
    CHECK((state.bytes() == reference));
  }
}

void adamw_rule(Element& e, int step) {
  e.m = 0.9 * e.m + 0.1 * e.g;
  e.v = 0.999 * e.v + 0.001 * e.g * e.g;
  const double mean = e.m / (1 - std::pow(0.9, step));
  const double mean_square = e.v / (1 - std::pow(0.999, step));
  e.p -= 0.1 * (mean / (std::sqrt(mean_square) + 1e-3) + 0.2 * e.p);
}

TEST_CASE("lion is its formula rounded once, with the same bits everywhere") {
  check_step(
      "lion", GENERATE(from_range(mixtures)),
      [](const Kernel& lion, const State& s) {
        lion({s.p.tensor(), s.g.tensor(), s.m.tensor(), 0.1, 0.875, 0.95, {"weight_decay", 0.2}});
      },
      [](Element& e) {
        const double blend = 0.875 * e.m + 0.125 * e.g;
        e.p -= 0.1 * ((blend == 0 ? 0 : std::copysign(1.0, blend)) + 0.2 * e.p);
        e.m = 0.95 * e.m + 0.05 * e.g;
      });
}

TEST_CASE("adamw is its formula rounded once, with the same bits everywhere") {
  const std::size_t mixture = GENERATE(range<std::size_t>(0, mixtures.size()));
  const int step = std::array{1, 2, 777, 1'000'000}[mixture];
  check_step(
      "adamw", mixtures[mixture],
      [&](const Kernel& adamw, const State& s) {
        adamw({s.p.tensor(),
               s.g.tensor(),
               s.m.tensor(),
               s.v.tensor(),
               step,
               0.1,
               {"eps", 1e-3},
               {"weight_decay", 0.2}});
      },
      [&](Element& e) { adamw_rule(e, step); });
}

TEST_CASE("sgd with momentum is its formula rounded once, with the same bits everywhere") {
  const bool nesterov = GENERATE(false, true);
  check_step(
      "sgd", mixtures[nesterov ? 2 : 0],
      [&](const Kernel& sgd, const State& s) {
        sgd({s.p.tensor(), s.g.tensor(), 0.1, s.m.tensor(), 0.9, 0.2, nesterov});
      },
      [&](Element& e) {
        const double gradient = e.g + 0.2 * e.p;
        e.m = 0.9 * e.m + gradient;
        e.p -= 0.1 * (nesterov ? gradient + 0.9 * e.m : e.m);
      });
}

TEST_CASE("sgd without momentum needs no buffer") {
  check_step(
      "sgd", mixtures[1],
      [](const Kernel& sgd, const State& s) { sgd({s.p.tensor(), s.g.tensor(), 0.1}); },
      [](Element& e) { e.p -= 0.1 * e.g; });
}

TEST_CASE("sgd at a rate of 0 leaves f64 weights as they are") {
  const std::vector<double> weights{1 + 1e-12, 1e-60, 1e60};
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Array p(backend, f64, weights);
    const Array g(backend, f64, {1, 1, 1});
    backend.runtime().kernel("sgd")({p.tensor(), g.tensor(), 0});
    CHECK(p.values() == weights);
  }
}

TEST_CASE("each member of a list takes its own step, from the host or from the device") {
  constexpr std::int64_t members = 1000;
  constexpr std::int64_t size = sample_size / members;
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel adamw = backend.runtime().kernel("adamw");
    std::vector<double> counts(members);
    for (std::int64_t k = 0; k < members; ++k) counts[k] = static_cast<double>(k / 2 % 7 + 1);
    const Array stored_counts(backend, f32, counts);
    const Array lr(backend, f64, {0.1});

    const State separate(backend, mixtures[0]);
    const State from_host(backend, mixtures[0]);
    const State from_device(backend, mixtures[0]);
    const auto list = [&](const Array& array) {
      std::vector<Tensor> tensors;
      for (std::int64_t k = 0; k < members; ++k) tensors.push_back(array.slice(k * size, size));
      return tensors;
    };
    std::vector<Tensor> steps;
    for (std::int64_t k = 0; k < members; ++k) {
      const auto part = [&](const Array& array) { return array.slice(k * size, size); };
      adamw(
          {part(separate.p), part(separate.g), part(separate.m), part(separate.v), counts[k], 0.1});
      steps.push_back(stored_counts.scalar(k));
    }
    const auto run = [&](const State& s, const Value& step, const Value& rate) {
      adamw({list(s.p), list(s.g), list(s.m), list(s.v), step, rate});
      return s.bytes() == separate.bytes();
    };
    CHECK(run(from_host, std::vector<Value>(counts.begin(), counts.end()), 0.1));
    CHECK(run(from_device, steps, lr.scalar()));
  }
}

TEST_CASE("a list of two dtypes is two launches") {
  for (const Backend& backend : Backend::compiled()) {
    INFO(backend.name());
    const Array wide(backend, f32, {1, 2});
    const Array narrow(backend, bf16, {3, 4});
    const Array g(backend, f32, {1});
    backend.runtime().kernel("sgd")(
        {std::vector{wide.scalar(0), narrow.scalar(0), wide.scalar(1), narrow.scalar(1)},
         std::vector(4, g.scalar()), 0.5});
    CHECK(backend.runtime().stats().launches == 2);
    CHECK(wide.values() == std::vector{0.5, 1.5});
    CHECK(narrow.values() == std::vector{2.5, 3.5});
  }
}

TEST_CASE("the call that compiles takes exactly one step, like every later call") {
  for (const Backend& backend : Backend::compiled()) {
    INFO(backend.name());
    for (int call = 0; call < 2; ++call) {
      const Array p(backend, f32, std::vector(5, 1.0));
      const Array g(backend, f32, std::vector(5, 1e-3));
      const Array m(backend, f32, std::vector(5, 0.0));
      backend.runtime().kernel("lion")({p.tensor(), g.tensor(), m.tensor(), 1e-3});
      CHECK(p.values() == std::vector<double>(5, 1 - 1e-3F));
      CHECK(m.values() == std::vector<double>(5, 1e-3F * 0.01F));
    }
  }
}

TEST_CASE("a hyper-parameter out of its range is refused by name") {
  const Backend cpu(Backend::Kind::cpu);
  const State s(cpu, mixtures[0]);
  const std::array tensors{s.p.tensor(), s.g.tensor(), s.m.tensor(), s.v.tensor()};
  const auto& [p, g, m, v] = tensors;
  const auto refusal = [&](std::string_view name, Kernel::ArgumentList arguments) {
    return message_of<ArgumentError>([&] { cpu.runtime().kernel(name)(arguments); });
  };
  CHECK(refusal("lion", {p, g, m, NAN}) == "lion: argument 'lr' must be finite, but got nan");
  CHECK(refusal("lion", {p, g, m, 1, 1.5}) ==
        "lion: argument 'beta1' must lie in [0, 1], but got 1.5");
  CHECK(refusal("adamw", {p, g, m, v, 0, 0.1}) ==
        "adamw: argument 'step' must be a whole number from 1 up, but got 0.0");
  CHECK(refusal("adamw", {p, g, m, v, 1, 0.1, {"beta2", 1}}) ==
        "adamw: argument 'beta2' must lie in [0, 1), but got 1.0");
  CHECK(refusal("sgd", {p, g, 0.1, {"momentum", 0.9}}) ==
        "sgd: momentum needs argument 'm', a buffer shaped like 'p' that starts at 0");
  CHECK((s.bytes() == State(cpu, mixtures[0]).bytes()));
  const Array half(cpu, f16, sample(4, 0.25, 1));
  CHECK(refusal("adamw", {p, g, m, half.tensor(), 1, 0.1}) ==
        "adamw: argument 'v' cannot be f16, in which small squares vanish; use f32 or bf16");
}

}  // namespace
}  // namespace kiln::test::optimizers_test
