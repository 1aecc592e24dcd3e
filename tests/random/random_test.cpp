#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <numeric>

#include "codegen/compile.hpp"
#include "ir/print.hpp"
#include "src/runtime/loaded_kernel.hpp"
#include "tests/random/coverage.hpp"
#include "tests/random/generator.hpp"
#include "tests/random/seeds.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/compilers.hpp"

namespace kiln::test::random_test {
namespace {

using codegen::Target;
using runtime::Access;

constexpr Seeds all_seeds{0, first_seed_with_quarters + 127};
constexpr Seeds quarter_seeds{first_seed_with_quarters, first_seed_with_quarters + 7};

Seeds chosen_seeds() { return Seeds::chosen({0, 63}, all_seeds); }

const Seeds all_tables{0, static_cast<int>(ir::all_dtypes.members().size()) - 1};
Trial table_number(int number) { return operation_table(ir::all_dtypes.members()[number]); }

/// Throws, naming each back end whose memory ends up unlike the interpreter's.
class Comparison {
 public:
  explicit Comparison(std::vector<Backend> backends) {
    for (Backend& backend : backends) {
      rivals_.push_back({std::string(backend.name()), std::move(backend)});
    }
  }

  /// The levels with narrower vectors than this machine's.
  static Comparison of_older_cpus() {
    Comparison result({});
    for (Target target = Target::host_cpu(); --target.level >= 2;) {
      if (target.vector_bits() == Target::host_cpu().vector_bits()) continue;
      const Backend backend(Backend::Kind::cpu);
      Access::of(backend.runtime().kernel("sgd")).engine().devices.use_cpu_target(target);
      result.rivals_.push_back({target.name(), backend});
    }
    return result;
  }

  void operator()(const Trial& trial, int /*seed*/) const {
    const Bytes expected = trial.run(oracle_.runtime().parse(trial.text), oracle_);
    std::vector<std::string> faults;
    for (const auto& [name, backend] : rivals_) {
      std::string fault;
      try {
        fault = trial.difference(expected, trial.run(backend.runtime().parse(trial.text), backend));
      } catch (const std::exception& error) {
        fault = error.what();
      }
      if (!fault.empty()) faults.push_back(fmt::format("{}: {}", name, fault));
    }
    if (!faults.empty()) throw std::runtime_error(fmt::to_string(fmt::join(faults, "; ")));
  }

 private:
  Backend oracle_{Backend::Kind::interpreter};
  std::vector<std::pair<std::string, Backend>> rivals_;
};

Seeds first_quarter(Seeds seeds) {
  return {seeds.first, seeds.first + (seeds.last - seeds.first) / 4};
}

TEST_CASE("every operation agrees with the interpreter on every pair of special values", "[run]") {
  CHECK(count_failures(all_tables, table_number, Comparison(Backend::compiled())) == 0);
}

TEST_CASE("narrow streams are copied and swapped over several chunks", "[run]") {
  std::vector<std::uint16_t> rising(5000), falling(5000);
  std::iota(rising.begin(), rising.end(), 30000);
  std::iota(falling.rbegin(), falling.rend(), 1);
  for (const Backend& backend : Backend::compiled()) {
    const Kernel swap = backend.runtime().parse(
        "kernel swap<T: i8 | bf16>(x: inout T[*n], y: inout T[*n]) {\n"
        "  each i in n { let old = x[i]; x[i] = y[i]; y[i] = old } }");
    for (const DType dtype : {DType::i8, DType::bf16}) {
      const Memory x = backend.upload(rising), y = backend.upload(falling);
      swap({x.tensor(dtype), y.tensor(dtype)});
      INFO(backend.name() << ", " << name_of(dtype));
      CHECK((x.download<std::uint16_t>() == falling && y.download<std::uint16_t>() == rising));
    }
  }
}

TEST_CASE("an i32 divides by a scalar as in C, but for 0 and overflow", "[run]") {
  std::vector<std::int32_t> values{0, 3, 7, 641, 1'000'000'007, INT32_MAX};
  for (int bit = 1; bit < 31; ++bit)
    values.insert(values.end(), {(1 << bit) - 1, 1 << bit, (1 << bit) + 1});
  for (const std::int32_t value : std::vector(values)) values.push_back(-value);
  values.push_back(INT32_MIN);
  for (const Backend& backend : Backend::compiled()) {
    const Kernel kernel = backend.runtime().parse(
        "kernel k(x: i32[n], y: out i32[n], d: i32) { each i in n { y[i] = x[i] / d } }");
    const Memory x = backend.upload(values), y = backend.zeros<std::int32_t>(values.size());
    for (const std::int64_t divisor : values) {
      kernel({x.tensor(DType::i32), y.tensor(DType::i32), divisor});
      std::vector<std::int32_t> expected;
      for (const std::int32_t value : values)
        expected.push_back(divisor == 0 ? 0 : static_cast<std::int32_t>(value / divisor));
      INFO(backend.name() << ", divisor " << divisor);
      REQUIRE(y.download<std::int32_t>() == expected);
    }
  }
}

TEST_CASE("random kernels agree with the interpreter", "[run]") {
  CHECK(count_failures(chosen_seeds(), random_trial, Comparison(Backend::compiled())) == 0);
}

TEST_CASE("random kernels with 8-bit floats agree with the interpreter", "[run]") {
  CHECK(count_failures(quarter_seeds, random_trial, Comparison(Backend::compiled())) == 0);
}

TEST_CASE("older CPU levels agree with the interpreter", "[levels][slow]") {
  if (Target::host_cpu().level == 2) SKIP_TEST("this CPU has the oldest level");
  const Comparison compare = Comparison::of_older_cpus();
  CHECK(count_failures(all_tables, table_number, compare) == 0);
  CHECK(count_failures(first_quarter(chosen_seeds()), random_trial, compare) == 0);
}

TEST_CASE("random kernels compile for GPUs that are not here", "[nvrtc][slow]") {
  constexpr std::array targets{"sm_75", "sm_86", "sm_90a", "sm_120"};
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Backend host(Backend::Kind::cpu);
  const auto compile = [&](const Trial& trial, int seed) {
    trial.compile(host.runtime().parse(trial.text), targets[seed % targets.size()]);
  };
  CHECK(count_failures(all_tables, table_number, compile) == 0);
  CHECK(count_failures(first_quarter(chosen_seeds()), random_trial, compile) == 0);
  CHECK(count_failures(quarter_seeds, random_trial, compile) == 0);
}

TEST_CASE("random kernels print back to themselves, and cover the language", "[text][slow]") {
  const Backend host(Backend::Kind::interpreter);
  std::mutex mutex;
  Features missing = required_features();
  const auto survey = [&](const Trial& trial, int /*seed*/) {
    const ir::Kernel kernel = Access::of(host.runtime().parse(trial.text)).ir();
    const ir::Kernel again = Access::of(host.runtime().parse(ir::print(kernel))).ir();
    if (print_canonical(again) != print_canonical(kernel)) {
      throw std::runtime_error("its printed text parses to another kernel");
    }
    const Features found = features_of(trial, kernel);
    const std::lock_guard lock(mutex);
    for (const std::string& feature : found) missing.erase(feature);
  };
  CHECK(count_failures(all_seeds, random_trial, survey) == 0);
  CHECK(missing == Features{});
}

}  // namespace
}  // namespace kiln::test::random_test
