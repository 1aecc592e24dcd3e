#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <deque>
#include <limits>
#include <numeric>

#include "kiln/optim.hpp"
#include "tests/kernels/fixture.hpp"
#include "tests/support/mock_gpu.hpp"

namespace kiln::test::optimizer_test {
namespace {

using namespace kiln::optim;
using enum DType;

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

/// One parameter on a back end, with its optimizer and that one's memory.
class Run {
 public:
  Run(const Backend& backend, const Rule& rule, DType dtype, const std::vector<double>& start,
      const OptimizerOptions& options = {})
      : backend_(backend),
        p_(backend, dtype, start),
        optimizer_(backend.runtime(), rule, std::vector{p_.tensor()}, allocator(), options) {
    optimizer_.init();
  }

  void step(const std::vector<double>& gradient) {
    const Array g(backend_, p_.dtype(), gradient);
    optimizer_.step(std::vector{g.tensor()});
    // Reading waits for the step, which must end before `g` is freed.
    REQUIRE(g.values().size() == gradient.size());
  }

  [[nodiscard]] const Array& p() const { return p_; }
  [[nodiscard]] const Optimizer& optimizer() const { return optimizer_; }

  [[nodiscard]] std::vector<double> state(std::string_view name) const {
    const Tensor& tensor = optimizer_.state(name)[0];
    const auto holder = std::ranges::find(memory_, tensor.data(), &Memory::data);
    const std::vector<std::byte> bytes = holder->download<std::byte>();
    std::vector<double> values;
    for (std::size_t at = 0; at < bytes.size(); at += size_of(tensor.dtype()))
      values.push_back(ir::Scalar::load(tensor.dtype(), &bytes[at]).to_double());
    return values;
  }

  [[nodiscard]] double scalar(std::string_view name) const { return state(name)[0]; }

  /// Overwrites state, as a host that resumes does.
  void restore(std::string_view name, const std::vector<double>& values) {
    const Tensor& tensor = optimizer_.state(name)[0];
    const Array saved(backend_, tensor.dtype(), values);
    const Tensor flat(tensor.data(), tensor.dtype(), saved.tensor().shape(), tensor.device());
    backend_.runtime().parse(
        "kernel copy<T: any>(x: T[n], y: out T[n]) { each i in n { y[i] = x[i] } }")(
        {saved.tensor(), flat});
    REQUIRE(state(name).size() == values.size());
  }

 private:
  Optimizer::Allocator allocator() {
    // Not zeros, so that `init` must do its work.
    return [this](std::size_t bytes) {
      return memory_.emplace_back(backend_.upload(std::vector<std::uint8_t>(bytes, 0x7f))).data();
    };
  }

  Backend backend_;
  Array p_;
  std::deque<Memory> memory_;
  Optimizer optimizer_;
};

double largest_magnitude(const std::vector<double>& values) {
  double largest = 0;
  for (const double value : values) largest = std::max(largest, std::abs(value));
  return std::isnan(std::reduce(values.begin(), values.end())) ? not_a_number : largest;
}

TEST_CASE("accumulated schedule-free AdamW trains bf16 weights, to the same bits everywhere") {
  const DType state_dtype = GENERATE(bf16, f32);
  const bool checks = GENERATE(false, true);
  const Schedule rate = warmup_constant_schedule(0, 0.1, 3);
  const Rule accumulated =
      MultiSteps(schedule_free(adamw(rate, {.b1 = 0}), rate, {.state_dtype = state_dtype}), 2);
  std::vector<double> start = sample(1);
  start.resize(40);
  std::vector<std::byte> reference;
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    Run run(backend, checks ? apply_if_finite(accumulated, 3) : accumulated, bf16, start);
    for (int call = 0; call < 200; ++call) {
      // The loss is half the sum of squares.
      run.step(run.p().values());
      if (checks && call == 50) run.step(std::vector(start.size(), not_a_number));
    }
    CHECK(run.scalar("multi_steps_gradient_step") == 100);
    CHECK(run.optimizer().state("schedule_free_z")[0].dtype() == state_dtype);
    if (checks) CHECK(run.scalar("apply_if_finite_total_notfinite") == 1);
    const Array average(backend, bf16, run.p().values());
    run.optimizer().to_eval_params(std::vector{average.tensor()});
    CHECK(largest_magnitude(average.values()) < 0.05);
    if (reference.empty()) reference = average.bytes();
    CHECK(average.bytes() == reference);
  }
}

TEST_CASE("a clip sees the mean of the accumulated gradients, and then what a rule made of it") {
  const Rule rule =
      MultiSteps(chain({clip_by_global_norm(2), sgd(3), clip_by_global_norm(0.5)}), 2);
  const std::vector<double> a = sample(1);
  const std::vector<double> b = sample(2);
  double norm = 0;
  for (std::size_t i = 0; i < sample_size; ++i) norm = std::hypot(norm, (a[i] + b[i]) / 2);
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    Run run(backend, rule, f32, std::vector(sample_size, 0.0));
    run.step(a);
    CHECK(largest_magnitude(run.p().values()) == 0);
    run.step(b);
    CHECK(std::abs(run.scalar("clip_norm") / norm - 1) < 1e-6);
    CHECK(std::abs(run.scalar("clip2_norm") - 6) < 1e-5);
    std::vector<double> errors = run.p().values();
    for (std::size_t i = 0; i < sample_size; ++i) errors[i] += (a[i] + b[i]) / 2 / norm * 0.5;
    CHECK(largest_magnitude(errors) < 1e-8);
  }
}

TEST_CASE("custom rules keep their own names, even those of the library and of each other") {
  const Rule doubled = custom(R"(
      language 1
      const sgd = 2
      fn select(x: f32) -> f32 { return x * sgd }
      fn rule(gradient: f32) -> f32 { return select(gradient) })");
  const Rule summed = custom(R"(
      fn rule(gradient: f32, total: f32, step: i64, rate: f64) -> (f32, f32) {
        return select(step > 1, (total + gradient) * f32(rate), 0), total + gradient
      })",
                             {{"rate", linear_schedule(0, 4, 4)}});
  for (const Backend& backend : Backend::all()) {
    Run run(backend, chain({doubled, summed, sgd(1)}), f32, {0});
    for (const double gradient : {1.0, 2.0, 3.0}) run.step({gradient});
    CHECK(run.p().values() == std::vector<double>{-(6 * 1 + 12 * 2)});
  }
}

TEST_CASE("a custom rule's helper does not take the place of a function of the library") {
  // Joined to the rule's name, the helper's would spell `lion_direction`.
  const Rule rule = custom(R"(
      import optim
      fn direction(momentum: f32, gradient: f32, beta: f64) -> f32 { return 100 }
      fn lion(g: f32) -> f32 { return lion_direction(0, g, 0.5) + direction(0, g, 0.5) })");
  Run run(Backend(Backend::Kind::interpreter), rule, f32, {0});
  run.step({7});
  CHECK(run.p().values() == std::vector{101.0});
}

TEST_CASE("a bf16 average decays as an exact one does, also past the largest count") {
  const double count = GENERATE(0.0, 0x1p31 - 1);
  const std::vector<double> zeros(64, 0.0);
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    Run run(backend, sgd(0, {.momentum = 0.999}), bf16, zeros);
    run.restore("sgd_trace", std::vector(zeros.size(), 1.0));
    run.restore("sgd_count", {count});
    for (int step = 0; step < 300; ++step) run.step(zeros);
    const std::vector<double> trace = run.state("sgd_trace");
    CHECK(run.optimizer().state("sgd_trace")[0].dtype() == bf16);
    // One element strays by about 0.025.
    CHECK(std::abs(std::reduce(trace.begin(), trace.end()) / 64 - std::pow(0.999, 300)) < 0.01);
  }
}

TEST_CASE("f16 weights take Adam's full step, and no more, on gradients too small to square") {
  for (const Backend& backend : Backend::all()) {
    Run run(backend, adam(0x1p-10), f16, {0});
    for (int step = 0; step < 8; ++step) run.step({1e-3});
    CHECK(run.p().values() == std::vector{-0x1p-7});
  }
}

TEST_CASE("f64 weights get f64 arithmetic, through every kind of rule") {
  const Rule same = custom("fn same(g: f32) -> f32 { return g * f32(1) }");
  const Rule step = schedule_free(chain({clip_by_global_norm(1e70), same, sgd(1)}), 1);
  for (const Backend& backend : Backend::all()) {
    Run run(backend, apply_if_finite(MultiSteps(step, 2), 1), f64, {1, 2e-60, 2e60});
    for (int call = 0; call < 2; ++call) run.step({0x1p-40, 1e-60, 1e60});
    CHECK(run.p().values() == std::vector{1 - 0x1p-40, 1e-60, 1e60});
  }
}

TEST_CASE("a host resumes from the state that 0.1 named for bf16 weights") {
  const Rule rule = MultiSteps(adam(0.25), 2);
  Run first(Backend(Backend::Kind::interpreter), rule, bf16, {1, 2});
  for (const double g : {1.0, -2.0, 3.0}) first.step({g, 1});
  Run second(Backend(Backend::Kind::interpreter), rule, bf16, first.p().values());
  const std::vector<std::string> names{"multi_steps_mini_step",
                                       "multi_steps_gradient_step",
                                       "multi_steps_acc_grads",
                                       "adam_count",
                                       "adam_mu",
                                       "adam_nu"};
  CHECK(second.optimizer().state_names() == names);
  for (const std::string& name : names) second.restore(name, first.state(name));
  for (Run* run : {&first, &second}) run->step({4, 1});
  CHECK(second.p().bytes() == first.p().bytes());
  CHECK(second.state("adam_nu") == first.state("adam_nu"));
}

TEST_CASE("a schedule takes a fraction of a step") {
  Run run(Backend(Backend::Kind::interpreter), sgd(warmup_constant_schedule(0, 5, 2.5)), f32, {0});
  for (int step = 0; step < 4; ++step) run.step({1});
  CHECK(run.p().values() == std::vector{-(0.0 + 2 + 4 + 5)});
}

TEST_CASE("a mask says whether a parameter decays") {
  for (const bool decays : {false, true}) {
    const Rule rule = lion(0.5, {.weight_decay = 0.25, .mask = std::vector{decays}});
    Run run(Backend(Backend::Kind::interpreter), rule, f32, {8});
    run.step({0});
    CHECK(run.p().values() == std::vector{decays ? 7.0 : 8.0});
  }
}

TEST_CASE("state has the names that checkpoints were saved under") {
  const Rule rule =
      apply_if_finite(MultiSteps(chain({clip_by_global_norm(1), sgd(1, {.momentum = 0.5}), lion(1),
                                        adam(1), schedule_free(adam(1, {.b1 = 0}), 1)}),
                                 2),
                      1);
  const Run run(Backend(Backend::Kind::interpreter), rule, f32, {0}, {.stochastic_rounding = true});
  CHECK(fmt::format("{}", fmt::join(run.optimizer().state_names(), " ")) ==
        "apply_if_finite_notfinite_count apply_if_finite_last_finite "
        "apply_if_finite_total_notfinite multi_steps_mini_step multi_steps_gradient_step "
        "multi_steps_acc_grads clip_norm sgd_trace lion_mu adam_count adam_mu adam_nu "
        "schedule_free_b1 schedule_free_weight_sum schedule_free_max_lr schedule_free_step_count "
        "schedule_free_z adam2_count adam2_nu skipped calls");
}

TEST_CASE("a wrong value or nesting is refused by name") {
  const auto refusal = [](const auto& make) { return message_of<ArgumentError>(make); };
  CHECK(refusal([] { adam(1, {.b2 = 1}); }) == "adam: argument 'b2' must lie in [0, 1), but got 1");
  CHECK_THAT(refusal([] { sgd(not_a_number); }), contains("sgd: argument 'learning_rate' must"));
  CHECK_THAT(refusal([] { lion(1, {.mu_dtype = i8}); }), contains("'mu_dtype' must be f64, f32"));
  CHECK_THAT(refusal([] { MultiSteps(sgd(1), 2.5); }), contains("must be a whole number from 1"));
  CHECK_THAT(refusal([] { schedule_free(schedule_free(sgd(1), 1), 1); }),
             contains("schedule_free twice"));
  const Backend backend(Backend::Kind::interpreter);
  CHECK_THAT(refusal([&] { Run(backend, adamw(1, {.mask = {{true, false}}}), f32, {0}); }),
             contains("'adamw_mask' has 2 entries, but there are 1 parameters"));
  const Rule clash = custom("fn grad(g: f32, scale: f64) -> f32 { return g }", {{"scale", 1}});
  CHECK_THAT(refusal([&] { Run(backend, clash, f32, {0}); }),
             contains("two things would be named 'grad_scale'"));
  CHECK_THAT(refusal([&] { Run(backend, sgd(1), i32, {0}); }), contains("'params[0]' must be f64"));
  CHECK_THAT(refusal([&] { Run(backend, adam(1), f16, {0}, {.state_dtype = f16}); }),
             contains("'adam_nu' would round to 0"));
  CHECK_THAT(refusal([&] { Run(backend, chain(std::vector(8, adamw(1))), f32, {0}); }),
             contains("but a kernel takes at most 64"));
}

TEST_CASE_METHOD(MockGpu, "a check, a clip and accumulation take three launches, and no wait",
                 "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Schedule rate = warmup_constant_schedule(0, 0.1, 3);
  const Rule inner = chain({clip_by_global_norm(1), schedule_free(adamw(rate, {.b1 = 0}), rate)});
  std::vector<Tensor> p;
  std::vector<Tensor> g;
  for (int i = 0; i < 148; ++i) {
    p.push_back(tensor(bf16, {768}));
    g.push_back(tensor(bf16, {768}));
  }
  Optimizer optimizer(runtime, apply_if_finite(MultiSteps(inner, 4), 3), p,
                      [&](std::size_t /*bytes*/) { return tensor(u8, {}).data(); });
  optimizer.step(g);
  CHECK(mock.record().launches.size() == 3);
  CHECK(mock.record().synchronizations == 0);
}

TEST_CASE("a parameter takes the rule of its label, and has only that rule's state") {
  const auto rule_for = [](const std::string& label) {
    return multi_transform(
        {{"a", lamb(0.5, {.eps = 0})}, {"b", chain({sgd(1), ema(0.5, {.debias = false})})}},
        {label});
  };
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    Run first(backend, rule_for("a"), f32, {2, -2}),
        second(backend, rule_for("b"), f32, {2, -2}, {.state_dtype = i8});
    first.step({8, 3});
    second.step({8, 3});
    CHECK(std::abs(first.p().values()[0] - 1) + std::abs(first.p().values()[1] + 3) < 1e-5);
    CHECK(first.optimizer().state("ema_ema")[0].size() == 0);
    CHECK(second.p().values() == std::vector<double>{-2, -3.5});
    CHECK(second.optimizer().state("ema_ema")[0].dtype() == i8);
    CHECK(second.state("ema_ema_scales") == std::vector{0x1p-6});
  }
  CHECK_THROWS_WITH(rule_for("c"), contains("has no rule for the label 'c'"));
}

TEST_CASE("Muon and Adafactor step a matrix by their closed forms") {
  const Runtime runtime({.interpret = true});
  const auto stepped = [&](const Rule& rule) {
    std::vector<float> weights(4), gradients{3, 0, 0, -4};
    std::deque<std::vector<std::uint64_t>> memory;
    Optimizer optimizer(
        runtime, rule, std::vector{Tensor(weights.data(), f32, {2, 2})},
        [&](std::size_t bytes) { return memory.emplace_back(bytes / 8 + 1).data(); });
    optimizer.init();
    optimizer.step(std::vector{Tensor(gradients.data(), f32, {2, 2})});
    return weights;
  };
  // One step of x = 1.5 x - 0.5 x^3, from the singular values 0.6 and 0.8.
  const std::vector<float> turned =
      stepped(muon(1, {.ns_coeffs = {{1.5, -0.5, 0}}, .ns_steps = 1}));
  CHECK(std::abs(turned[0] + 0.792) + std::abs(turned[3] - 0.944) < 1e-5);
  // An element's estimate is its row's mean square times its column's, over the whole's.
  const std::vector<float> factored = stepped(adafactor(1, {.min_dim_size_to_factor = 2,
                                                            .multiply_by_parameter_scale = false,
                                                            .clipping_threshold = {}}));
  CHECK(std::abs(factored[0] + 3 / 1.8) + std::abs(factored[3] - 4 / 3.2) < 1e-5);
}

TEST_CASE("master weights take steps that are too small for bf16") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    Run run(backend, sgd(1), bf16, {1, -2}, {.master_weights = true});
    for (int step = 0; step < 5; ++step) run.step({0x1p-10, 0x1p-20});
    const Array masters(backend, f32, {0, 0});
    run.optimizer().read_master_weights(std::vector{masters.tensor()});
    CHECK(masters.values() == std::vector<double>{1 - 5 * 0x1p-10, -2 - 5 * 0x1p-20});
    CHECK(run.p().values() == std::vector<double>{1 - 0x1p-8, -2});

    Run wide(backend, sgd(1), f32, {1}, {.master_weights = true});
    wide.step({0.25});
    CHECK(wide.optimizer().state("master")[0].size() == 0);
    CHECK(wide.p().values() == std::vector<double>{0.75});
  }
}

}  // namespace
}  // namespace kiln::test::optimizer_test
