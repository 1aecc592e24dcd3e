// KILN_TEST_LOWERINGS chooses where the kernels run: see tests/tiles/harness.hpp.
#include <fmt/format.h>

#include <array>
#include <atomic>
#include <set>
#include <stdexcept>

#include "src/runtime/compiler.hpp"
#include "src/runtime/loaded_kernel.hpp"
#include "tests/random/seeds.hpp"
#include "tests/random/tiled/generator.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/compilers.hpp"
#include "tests/tiles/harness.hpp"
#include "tests/tiles/scheduled_call.hpp"

namespace kiln::test::random_tiles_test {
namespace {

using tiled::random_sample;
using tiled::Sample;

constexpr Seeds usual_seeds{0, 127};
constexpr Seeds quarter_seeds{tiled::first_seed_with_quarters,
                              tiled::first_seed_with_quarters + 15};
constexpr Seeds all_seeds{0, tiled::first_seed_with_quarters + 511};

Seeds chosen_seeds() { return Seeds::chosen(usual_seeds, all_seeds); }

/// The one way in which a GPU may refuse a kernel that runs on the CPU.
bool lacks_room(const std::exception& error) {
  return std::string_view(error.what()).find("bytes of shared memory, but") != std::string::npos;
}

/// Runs the samples on each lowering that `is_wanted`, and returns how many failed. Every 32nd has
/// at least `many_programs`.
template <typename Filter>
int failures_on(Seeds seeds, const Filter& is_wanted, int many_programs = 1) {
  std::vector<const Lowering*> lowerings;
  for (const Lowering& lowering : Lowering::with_scheduled()) {
    if (is_wanted(lowering)) lowerings.push_back(&lowering);
  }
  if (lowerings.empty()) {
    note_skip("none of its lowerings can run");
    return 0;
  }
  std::atomic<std::size_t> runs = 0;
  std::atomic<std::size_t> refusals = 0;
  const auto make = [&](int seed) {
    return tiled::Generator(seed, seed % 32 == 31 ? many_programs : 1).generate();
  };
  const int failures = count_failures(seeds, make, [&](const Sample& sample, int) {
    const Arrays expected = run(reference_runtime(), sample.call);
    const Judge judge = [&](const Arrays& got) {
      for (const auto& [name, array] : got) {
        const std::string wrong = mismatch(array, expected.at(name).values);
        if (!wrong.empty()) return fmt::format("{}: {}", name, wrong);
      }
      return std::string();
    };
    std::string faults;
    for (const Lowering* lowering : lowerings) {
      std::string fault;
      ++runs;
      try {
        fault = attempt(*lowering, sample.name, {sample.call, judge});
      } catch (const std::exception& error) {
        refusals += lacks_room(error) ? 1 : 0;
        if (!lacks_room(error)) fault = error.what();
      }
      if (!fault.empty())
        faults += fmt::format("\n  {}: {}", lowering->name, fault.substr(0, fault.find('\n')));
    }
    if (!faults.empty()) throw std::runtime_error(faults);
  });
  CHECK(refusals <= 2 + runs / 8);
  return failures;
}

TEST_CASE("random tiled kernels agree with the interpreter on the CPU", "[cpu][slow]") {
  CHECK(failures_on(chosen_seeds(), [](const Lowering& on) { return on.name == "CPU"; }) == 0);
}

TEST_CASE("random tiled kernels agree with the interpreter as scheduled IR", "[scheduled][slow]") {
  const auto is_scheduled = [](const Lowering& on) { return !on.scheduled_for.empty(); };
  CHECK(failures_on(chosen_seeds(), is_scheduled, 12) == 0);
}

TEST_CASE("random tiled kernels agree with the interpreter on a GPU", "[gpu]") {
  const auto is_gpu = [](const Lowering& on) { return on.kind == Backend::Kind::gpu; };
  // Enough for each block of a persistent grid to run several.
  CHECK(failures_on(chosen_seeds(), is_gpu, 300) == 0);
}

TEST_CASE("random tiled kernels with 8-bit and TF32 dots agree with the interpreter",
          "[dots][slow]") {
  const Seeds seeds = Seeds::chosen({0, 47}, all_seeds);
  const auto is_wanted = [](const Lowering& on) {
    return on.name != "interpreter" && on.older_level == 0;
  };
  constexpr int offset = tiled::first_typed_seed;
  CHECK(failures_on({offset + seeds.first, offset + seeds.last}, is_wanted) == 0);
}

TEST_CASE("random tiled kernels with 8-bit floats agree with the interpreter", "[quarters][slow]") {
  CHECK(failures_on(quarter_seeds, [](const Lowering& /*on*/) { return true; }) == 0);
}

TEST_CASE("the usual seeds between them have every operation of a schedule", "[coverage][slow]") {
  // A `share` becomes a `send` or a `receive`.
  std::set<std::string_view> missing{"barrier", "dot", "columns_below"};
  for (const ir::OpcodeInfo& row : ir::opcode_table) {
    if (row.code >= ir::Opcode::convert && row.code != ir::Opcode::share) missing.insert(row.name);
  }
  for (int seed = usual_seeds.first; seed <= usual_seeds.last; ++seed) {
    const Call call = random_sample(seed).call;
    try {
      const ScheduledCall scheduled(kernel_of(reference_runtime(), call), call, "sm_90a");
      walk(scheduled.grids()[0].kernel.body,
           [&](const ir::Op& op) { missing.erase(info(op.code).name); });
    } catch (const CompileError& error) {
      if (!lacks_room(error)) throw;
    }
  }
  CHECK(missing == std::set<std::string_view>{});
}

TEST_CASE("random tiled kernels compile for GPUs that are not here", "[nvrtc][slow]") {
  constexpr std::array targets{"sm_90a", "sm_86"};
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Options options = Options::from_environment();
  const runtime::Compiler compiler(options);
  const auto compile = [&](const Sample& sample, int seed) {
    const Kernel kernel = kernel_of(reference_runtime(), sample.call);
    const runtime::LoadedKernel& loaded = runtime::Access::of(kernel);
    const PlacedCall placed(sample.call, Device::cpu());
    signature::Call bound;
    loaded.signature().bind(placed.arguments(), signature::Purpose::run, bound);
    const codegen::Target target = codegen::Target::parse(targets[seed % targets.size()]);
    try {
      if (compiler.build(compiler.aim(loaded.ir(), bound.specialization(0), target)).binary.empty())
        throw std::runtime_error("there is no binary");
    } catch (const CompileError& error) {
      if (!lacks_room(error)) throw;
    }
  };
  CHECK(count_failures(Seeds::chosen({0, 7}, all_seeds), random_sample, compile) == 0);
  for (const int first : {quarter_seeds.first, tiled::first_typed_seed})
    CHECK(count_failures({first, first + 3}, random_sample, compile) == 0);
}

}  // namespace
}  // namespace kiln::test::random_tiles_test
