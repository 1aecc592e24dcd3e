#include <fmt/format.h>

#include <tuple>

#include "codegen/cuda/nvrtc.hpp"
#include "kiln/detail/internal_error.hpp"
#include "src/runtime/inspect.hpp"
#include "tools/bench/benchmarks.hpp"
#include "tools/cli/measure.hpp"
#include "tools/cli/report.hpp"

namespace kiln::bench {
namespace {

constexpr int new_key_rounds = 11;

Result compare(const Setting& setting, const std::string& name, const std::string& tensors) {
  const runtime::DeviceDescription device = setting.processor.opened().describe();
  const auto target = device.target.sm() > 0 ? device.target : codegen::Target::for_gpu(9, 0);
  const auto& nvrtc = codegen::Nvrtc::open(setting.options.libnvrtc, device.driver_version);
  const cli::Sampler by_hand = [&] {
    return cli::wall_time(
        [&] { std::ignore = nvrtc.compile(hand_written("lion_list.cu"), target); });
  };

  const cli::Sampler kiln = [&] {
    std::filesystem::remove_all(setting.options.cache_dir);
    const Runtime runtime(setting.options);
    const cli::Call call = cli::describe_call(
        runtime, {.kernel = "lion", .arguments = {"p=" + tensors, "g=[p]", "m=[p]", "lr=1e-4"}});
    const auto placed = cli::PlacedCall::without_data(call, Device::cuda());
    const cli::Seconds time = cli::wall_time(
        [&] { runtime::precompile(call.kernel, placed.arguments(), target.name()); });
    detail::expect(runtime.stats().compiles == 1, "a new key did not cost one compile");
    return time;
  };

  // NVRTC's first compile in a process is much slower than the rest.
  by_hand();
  const cli::Medians medians = cli::alternate(new_key_rounds, kiln, by_hand);
  return {.name = fmt::format("new key, {}, {}", name, target.name()),
          .kiln = cli::format_time(medians.subject),
          .peer = "NVRTC alone " + cli::format_time(medians.peer),
          .outcome = fmt::format("{:.2f}x", medians.subject / medians.peer),
          .goal = "<= 1.3x"};
}

}  // namespace

Results new_key(const Setting& setting) {
  return {compare(setting, "a list", "f32[768,768]x148"),
          compare(setting, "one tensor", "f32[4097,1024]")};
}

}  // namespace kiln::bench
