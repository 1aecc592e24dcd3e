#include <fmt/format.h>

#include <set>
#include <system_error>

#include "codegen/cuda/nvrtc.hpp"
#include "src/runtime/cuda/device.hpp"
#include "src/runtime/cuda/driver.hpp"

namespace kiln::runtime::cuda {
namespace {

namespace fs = std::filesystem;
using codegen::Target;

std::string check_wsl(const Driver* driver) {
  if (driver != nullptr) return "the GPU is reached through Windows";
  std::error_code ignored;
  const fs::path library = fs::path(wsl_driver_folder) / "libcuda.so.1";
  if (!fs::exists("/dev/dxg", ignored)) {
    throw DeviceError(
        "Windows shares no GPU with this system: /dev/dxg is missing\n"
        "fix: run `wsl --update` in Windows, and check that `wsl -l -v` shows version 2");
  }
  if (!fs::exists(library, ignored)) {
    throw DeviceError(
        fmt::format("{} is missing\nfix: {}", shown(library), driver_install_advice()));
  }
  return fmt::format("Windows offers its driver at {}", shown(library));
}

std::string check_device(const Driver& driver, int index) {
  const DeviceInfo& device = driver.device(index);
  const DeviceScope scope(driver, index);
  std::size_t free = 0;
  std::size_t total = 0;
  driver.check(driver.cuMemGetInfo(&free, &total), "asking for the free memory");
  return fmt::format("{}, {}, {} multiprocessors, {} of {} MiB free",
                     detail::printable(device.name), device.target.name(), device.multiprocessors,
                     free >> 20, total >> 20);
}

std::string check_nvrtc(const Options& options, const Driver* driver) {
  std::set<Target> targets;
  for (int index = 0; driver != nullptr && index < driver->device_count(); ++index) {
    targets.insert(driver->device(index).target);
  }
  if (targets.empty()) targets.insert(Target::for_gpu(8, 0));
  std::set<std::string> lines;
  for (const Target& target : targets) {
    const auto& nvrtc =
        codegen::Nvrtc::open(options.libnvrtc, driver ? driver->version() : 0, target.sm());
    const std::string built = nvrtc.compile("__global__ void probe() {}", target).architecture;
    std::string line = fmt::format("NVRTC {} at {}", nvrtc.version(), shown(nvrtc.path()));
    if (built != target.name())
      line += fmt::format(", which gives {} the code of {}", target.name(), built);
    lines.insert(line);
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

}  // namespace

std::vector<Finding> diagnose(const Options& options) {
  const Driver* driver = nullptr;
  std::vector findings{examine("driver", [&] {
    driver = &Driver::open(options.libcuda);
    return fmt::format("CUDA {}.{} at {}", driver->version() / 1000, driver->version() % 1000 / 10,
                       shown(driver->path()));
  })};
  if (is_wsl()) findings.push_back(examine("wsl2", [&] { return check_wsl(driver); }));
  const Finding compiler = examine("nvrtc", [&] { return check_nvrtc(options, driver); });
  for (int index = 0; driver != nullptr && index < driver->device_count(); ++index) {
    Finding& gpu = findings.emplace_back(
        examine(fmt::format("cuda:{}", index), [&] { return check_device(*driver, index); }));
    gpu.is_ready_device = gpu.ok && compiler.ok;
  }
  findings.push_back(compiler);
  return findings;
}

}  // namespace kiln::runtime::cuda
