#include <fmt/format.h>

#include <cstdint>

#include "src/runtime/cuda/driver.hpp"
#include "tools/bench/benchmarks.hpp"
#include "tools/cli/measure.hpp"
#include "tools/cli/report.hpp"

namespace kiln::bench {
namespace {

constexpr std::string_view gpt2_shapes =
    "[50257,768],[1024,768],[768,2304]x12,[2304]x12,[768,768]x12,[768,3072]x12,[3072]x12,"
    "[3072,768]x12,[768]x74";

std::int64_t free_memory(const runtime::cuda::Driver& driver) {
  std::size_t free = 0;
  std::size_t total = 0;
  driver.check(driver.cuMemGetInfo(&free, &total), "asking for the free memory");
  return static_cast<std::int64_t>(free);
}

/// What loading and running the kernel takes on the GPU, beyond its tensors.
std::string extra_memory(const cli::Call& call, const cli::PlacedCall& placed,
                         const Setting& setting) {
  const auto& driver = runtime::cuda::Driver::open(setting.options.libcuda);
  const std::int64_t before = free_memory(driver);
  const std::size_t workspace = call.kernel.workspace_size(placed.arguments());
  // Asked before the wait, at which a stream-ordered allocator would hand its memory back.
  std::int64_t during = 0;
  setting.processor.time([&] {
    for (int step = 0; step < 10; ++step) call.kernel(placed.arguments());
    during = free_memory(driver);
  });
  const auto growth = static_cast<std::uint64_t>(std::max<std::int64_t>(before - during, 0));
  return fmt::format("; workspace {}, memory +{}", cli::format_bytes(workspace),
                     cli::format_bytes(growth));
}

Result step(const Setting& setting, cli::CallRequest request, DType dtype) {
  request.arguments.push_back(fmt::format("p={}{}", name_of(dtype), gpt2_shapes));
  const cli::Call call = cli::describe_call(Runtime(setting.options), request);
  const cli::PlacedCall placed(call, setting.processor);
  const bool on_gpu = setting.processor.device().kind == Device::Kind::cuda;
  const std::string memory = on_gpu ? extra_memory(call, placed, setting) : "";
  const cli::Bandwidth speed = cli::measure_bandwidth(call, placed, setting.processor);
  return {.name = fmt::format("GPT-2 {} {}", request.kernel, name_of(dtype)),
          .kiln = fmt::format("{}, {:.0f} GB/s", cli::format_time(speed.call_time),
                              speed.call_gb_per_second()),
          .peer = fmt::format("copy {:.0f} GB/s", speed.copy_gb_per_second()),
          .outcome = fmt::format("{:.1f}%{}", speed.percent_of_copy(), memory),
          .goal = on_gpu ? fmt::format(">= {}%", dtype == DType::f32 ? 95 : 90) : ""};
}

}  // namespace

Results optimizer_steps(const Setting& setting) {
  const std::vector<cli::CallRequest> optimizers{
      {.kernel = "lion", .arguments = {"g=[p]", "m=[p]", "lr=1e-4", "weight_decay=0.01"}},
      {.kernel = "adamw", .arguments = {"g=[p]", "m=[p]", "v=[p]:0..1", "step=100", "lr=1e-4"}}};
  Results results;
  for (const cli::CallRequest& optimizer : optimizers) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      results.push_back(step(setting, optimizer, dtype));
    }
  }
  return results;
}

}  // namespace kiln::bench
