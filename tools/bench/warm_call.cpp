#include <fmt/format.h>

#include <array>

#include "codegen/cuda/nvrtc.hpp"
#include "src/runtime/buffer.hpp"
#include "src/runtime/cuda/module.hpp"
#include "tools/bench/benchmarks.hpp"
#include "tools/cli/measure.hpp"
#include "tools/cli/report.hpp"

namespace kiln::bench {
namespace {

using runtime::Buffer;
using runtime::cuda::Driver;

constexpr int rounds = 501;
/// The driver's queue holds several times this. Once it is full, launches wait for the GPU.
constexpr int batch = 128;
constexpr int elements = 16;

template <typename Launch>
cli::Sampler host_time_of(const Driver& driver, Launch launch) {
  return [&driver, launch] {
    const cli::Seconds time = cli::wall_time([&] {
      for (int i = 0; i < batch; ++i) launch();
    });
    driver.check(driver.cuStreamSynchronize(nullptr), "waiting for the GPU");
    return time / batch;
  };
}

Buffer zeros(const runtime::OpenDevice& device) {
  const std::array<float, elements> values{};
  Buffer buffer(device, sizeof(values));
  buffer.upload(std::as_bytes(std::span(values)));
  return buffer;
}

}  // namespace

Results warm_call(const Setting& setting) {
  const Driver& driver = Driver::open(setting.options.libcuda);
  const runtime::OpenDevice& gpu = setting.processor.opened();
  const Device device = setting.processor.device();
  const std::array buffers{zeros(gpu), zeros(gpu), zeros(gpu)};

  const Kernel lion = Runtime(setting.options).kernel("lion");
  const Tensor p(buffers[0].data(), DType::f32, {elements}, device);
  const Tensor g(buffers[1].data(), DType::f32, {elements}, device);
  const Tensor m(buffers[2].data(), DType::f32, {elements}, device);
  const cli::Sampler kiln = host_time_of(driver, [&] { lion({p, g, m, {"lr", 1e-4}}); });

  const auto& nvrtc = codegen::Nvrtc::open(setting.options.libnvrtc, driver.version());
  const runtime::cuda::Module module(
      driver, nvrtc.compile(hand_written("lion_one.cu"), setting.processor.target()).cubin);
  CUfunction function = module.function("lion_one", device.index, 0);
  std::array pointers{p.data(), g.data(), m.data()};
  int size = elements;
  float lr = 1e-4F;
  std::array<void*, 5> parameters{pointers.data(), &pointers[1], &pointers[2], &size, &lr};
  const cli::Sampler bare = host_time_of(driver, [&] {
    driver.check(
        driver.cuLaunchKernel(function, 1, 1, 1, 256, 1, 1, 0, nullptr, parameters.data(), nullptr),
        "launching lion_one");
  });

  const cli::Medians medians = cli::alternate(rounds, kiln, bare);
  return {{.name = "warm call, f32[16]",
           .kiln = cli::format_time(medians.subject),
           .peer = "cuLaunchKernel " + cli::format_time(medians.peer),
           .outcome = fmt::format("{:+.2f} us", (medians.subject - medians.peer).count() * 1e6),
           .goal = "<= +0.3 us"}};
}

}  // namespace kiln::bench
