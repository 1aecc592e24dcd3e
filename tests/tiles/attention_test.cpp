#include "tests/tiles/attention.hpp"

#include <fmt/format.h>

#include <deque>
#include <future>
#include <limits>

#include "src/runtime/cuda/driver.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::attention_test {
namespace {

using Kind = Backend::Kind;

Case fixed(std::string name, const Call& call) {
  return {std::move(name), [call](Kind) { return attention_problem(call); }};
}

// These are the variants that get the largest tiles, and in which a block runs many programs.
TEST_CASE("plain attention is accurate over many more programs than processors", "[plain][slow]") {
  std::vector<Case> cases;
  for (const int dim : {64, 80, 128, 256}) {
    for (const bool causal : {false, true}) {
      const DType dtype = causal == (dim > 80) ? DType::f16 : DType::bf16;
      cases.push_back(
          {fmt::format("{} d{} causal={}", name_of(dtype), dim, causal), [=](Kind kind) {
             AttentionSizes n{1, 1, 70, 70, dim};
             if (kind == Kind::cpu) n = {2, 3, 200, 270, dim};
             if (kind == Kind::gpu) n = {3, 3072 / dim, 520, 400, dim, 2};
             Call call = attention_call(dtype, n);
             call.scalars["causal"] = causal;
             return attention_problem(std::move(call));
           }});
    }
  }
  cases.push_back({"decode of a large batch", [](Kind kind) {
                     const int batch = kind == Kind::gpu ? 300 : 2;
                     return attention_problem(
                         attention_call(DType::bf16, {batch, 8, 1, 90, 64, 4}));
                   }});
  cases.push_back({"decode of one long sequence", [](Kind kind) {
                     const int keys = kind == Kind::interpreter ? 600 : 20'001;
                     return attention_problem(attention_call(DType::f16, {1, 20, 1, keys, 64, 1}));
                   }});
  CHECK(failures_in(cases, 3) == 0);
}

TEST_CASE("a row that sees no key gives 0, and a bias of the least finite value stays finite") {
  std::vector<Case> cases;
  for (const DType dtype : {DType::f16, DType::f32}) {
    const double least = dtype == DType::f16 ? -65504 : std::numeric_limits<float>::lowest();
    for (const bool decode : {false, true}) {
      const auto add = [&](const char* name, const Array& array, bool is_zero) {
        Call call = attention_call(dtype, {1, 1, 2, 2, 16});
        call.inputs[name] = array;
        call.scalars["decode"] = decode;
        const Judge judge = [is_zero](const Arrays& got) {
          const std::vector<double>& o = got.at("o").values;
          const auto is_right = [&](double x) { return is_zero ? x == 0 : std::isfinite(x); };
          return std::all_of(o.begin() + 16, o.end(), is_right) ? "" : "row 1 is wrong";
        };
        cases.push_back(
            {fmt::format("{} {} of {} decode={}", name_of(dtype), name, array.values[3], decode),
             [=](Kind) { return Problem{call, judge}; }});
      };
      add("mask", {DType::boolean, {1, 1, 2, 2}, {1, 1, 0, 0}}, true);
      add("bias", {dtype, {1, 1, 2, 2}, {0, 0, -HUGE_VAL, -HUGE_VAL}}, true);
      add("bias", {dtype, {1, 1, 2, 2}, {0, 0, least, least}}, false);
    }
  }
  CHECK(failures_in(cases) == 0);
}

TEST_CASE("keys count after a long run of -inf in the bias") {
  Call call = attention_call(DType::f16, {1, 1, 20, 300, 16});
  call.inputs["bias"] = Array::filled(DType::f32, {1, 1, 1, 300}, 0);
  std::fill_n(call.inputs["bias"].values.begin(), 260, -HUGE_VAL);
  CHECK(failures_in({fixed("late keys", call)}) == 0);
}

TEST_CASE("with no keys every output is 0, and with no queries nothing is written") {
  std::vector<Case> cases;
  for (const auto& [q_len, k_len] : {std::pair{20, 0}, {1, 0}, {0, 20}}) {
    Call call = attention_call(DType::f16, {1, 2, q_len, k_len, 16});
    ask_for_lse(call);
    cases.push_back(fixed(fmt::format("{}/{}", q_len, k_len), call));
  }
  CHECK(failures_in(cases) == 0);
}

TEST_CASE("a causal mask starts from the corner that the call names") {
  std::vector<Case> cases;
  for (const bool top_left : {false, true}) {
    Call call = attention_call(DType::f16, {1, 1, 2, 5, 1});
    call.inputs["q"].values = {0, 0};
    call.inputs["v"].values = {0, 1, 2, 3, 4};
    call.scalars = {{"causal", true}, {"top_left", top_left}};
    const Judge judge = [top_left](const Arrays& got) {
      return mismatch(got.at("o"), top_left ? std::vector{0.0, 0.5} : std::vector{1.5, 2.0});
    };
    cases.push_back(
        {fmt::format("top_left={}", top_left), [=](Kind) { return Problem{call, judge}; }});
  }
  CHECK(failures_in(cases) == 0);
}

TEST_CASE("a bias that comes and goes makes two keys and three right answers") {
  const Problem without = attention_problem(attention_call(DType::f32, {1, 1, 4, 4, 16}));
  Call biased = without.call;
  biased.inputs["bias"] = Array::normal(DType::f32, {1, 1, 4, 4}, 9);
  const Problem with = attention_problem(biased);
  for (const Lowering& lowering : Lowering::all()) {
    INFO(lowering.name);
    const Runtime runtime = lowering.fresh_runtime();
    for (const Problem* problem : {&with, &without, &with}) {
      CHECK(problem->judge(run(runtime, problem->call, lowering.device())) == "");
    }
    CHECK(runtime.stats().compiles == (lowering.kind == Kind::interpreter ? 0 : 2));
  }
}

TEST_CASE("the lengths from 1 to 512 need two binaries") {
  for (const Lowering& lowering : Lowering::all()) {
    if (lowering.kind == Kind::interpreter || lowering.older_level > 0) continue;
    INFO(lowering.name);
    const Runtime runtime = lowering.fresh_runtime();
    const Kernel attention = runtime.kernel("attention");
    const std::vector<std::byte> zeros(std::size_t{512} * 16 * 2);
    const Memory input(lowering.device(), zeros);
    const Memory output(lowering.device(), zeros);
    for (std::int64_t length = 1; length <= 512; ++length) {
      const Tensor x = input.tensor(DType::f16, {1, 1, length, 16});
      attention({x, x, x, output.tensor(DType::f16, {1, 1, length, 16}), {"causal", true}});
    }
    CHECK(output.download<std::byte>() == zeros);
    CHECK(runtime.stats().compiles == 2);
  }
}

TEST_CASE("the number of threads changes no bit of a result") {
  for (const Lowering& lowering : Lowering::all()) {
    if (lowering.name != "CPU") continue;
    Options alone = lowering.options;
    alone.threads = 1;
    for (const std::int64_t q_len : {3, 200}) {
      Call call = attention_call(DType::f32, {1, 3, q_len, 900, 64});
      call.scalars["causal"] = true;
      CHECK(difference(run(lowering.runtime, call), run(Runtime(alone), call)) == "");
    }
  }
}

/// On a GPU, in a stream that is not ordered with any other.
void launch_repeatedly(const Lowering& lowering, const Kernel& kernel, const PlacedCall& placed) {
  if (lowering.kind != Kind::gpu) {
    for (int round = 0; round < 3; ++round) kernel(placed.arguments());
    return;
  }
  const auto& driver = runtime::cuda::Driver::open(lowering.options.libcuda);
  const runtime::cuda::DeviceScope scope(driver, 0);
  CUstream stream = nullptr;
  driver.check(driver.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "making a stream");
  for (int round = 0; round < 50; ++round) kernel(placed.arguments(), {.stream = stream});
  driver.check(driver.cuStreamSynchronize(stream), "waiting for a stream");
  driver.cuStreamDestroy(stream);
}

// Split keys and balanced grids both keep state in the workspace.
TEST_CASE("calls on several streams and threads at once do not disturb each other") {
  std::vector<Problem> problems;
  for (unsigned i = 0; i < 6; ++i) {
    Call call = attention_call(DType::f16, {1, 4, i % 2 == 0 ? 2 : 300, 700, 64}, 10 * i);
    call.scalars["causal"] = true;
    problems.push_back(attention_problem(call));
  }
  for (const Lowering& lowering : Lowering::all()) {
    if (lowering.kind == Kind::interpreter || lowering.older_level > 0) continue;
    INFO(lowering.name);
    const Kernel attention = lowering.runtime.kernel("attention");
    std::deque<PlacedCall> placed;
    for (const Problem& problem : problems) {
      attention.prepare(placed.emplace_back(problem.call, lowering.device()).arguments());
    }
    std::vector<std::future<void>> running;
    for (const PlacedCall& call : placed) {
      running.push_back(
          std::async(std::launch::async, [&] { launch_repeatedly(lowering, attention, call); }));
    }
    for (std::future<void>& one : running) one.get();
    for (std::size_t i = 0; i < problems.size(); ++i) {
      CHECK(problems[i].judge(placed[i].outputs()) == "");
    }
  }
}

}  // namespace
}  // namespace kiln::test::attention_test
