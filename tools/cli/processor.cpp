#include "tools/cli/processor.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "src/runtime/cpu/thread_pool.hpp"
#include "src/signature/spelling.hpp"
#include "tools/cli/errors.hpp"
#include "tools/cli/report.hpp"

namespace kiln::cli {
namespace {

using runtime::cuda::Driver;

int gpu_index(std::string_view name) {
  if (name == "cuda") return 0;
  if (constexpr std::string_view prefix = "cuda:"; name.starts_with(prefix)) {
    const int index = signature::read_number<int>(name.substr(prefix.size())).value_or(-1);
    if (index >= 0) return index;
  }
  throw UsageError(fmt::format("--device must be cpu, cuda or cuda:N, but got {}", quote(name)));
}

}  // namespace

Processor::Processor(const Options& options, std::string_view name)
    : threads_(runtime::cpu::available_threads()) {
  if (options.threads > 0) threads_ = std::min(threads_, options.threads);
  if (name == "cpu") return;
  try {
    use_gpu(options, name.empty() ? 0 : gpu_index(name));
  } catch (const DeviceError&) {
    if (!name.empty()) throw;
  }
}

void Processor::use_gpu(const Options& options, int index) {
  const Driver& driver = Driver::open(options.libcuda);
  scope_.emplace(driver, index);
  driver_ = &driver;
  device_ = Device::cuda(index);
}

codegen::Target Processor::target() const {
  return driver_ == nullptr ? codegen::Target::host_cpu() : driver_->device(device_.index).target;
}

std::string Processor::name() const {
  return driver_ == nullptr ? "cpu" : fmt::format("cuda:{}", device_.index);
}

std::string Processor::description() const {
  const std::string what = driver_ == nullptr ? format_count(threads_, "thread", "threads")
                                              : driver_->device(device_.index).name;
  return fmt::format("{} ({}, {})", name(), what, target().name());
}

}  // namespace kiln::cli
