#include "tools/cli/processor.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "src/runtime/cpu/thread_pool.hpp"
#include "src/runtime/devices.hpp"
#include "src/signature/device.hpp"
#include "tools/cli/errors.hpp"
#include "tools/cli/report.hpp"

namespace kiln::cli {
namespace {

std::unique_ptr<runtime::OpenDevice> open_named(const Options& options, std::string_view name) {
  if (name.empty()) return runtime::open_default_device(options);
  if (const auto device = signature::read_device(name))
    return runtime::open_device(options, *device);
  throw UsageError(fmt::format("--device must be cpu, cuda or cuda:N, but got {}", quote(name)));
}

}  // namespace

Processor::Processor(const Options& options, std::string_view name)
    : opened_(open_named(options, name)),
      scope_(opened_->make_current()),
      threads_(runtime::cpu::available_threads()) {
  if (options.threads > 0) threads_ = std::min(threads_, options.threads);
}

std::string Processor::name() const { return signature::describe(device()); }

std::string Processor::description() const {
  const std::string what = target().has_own_memory() ? opened_->describe().model
                                                     : format_count(threads_, "thread", "threads");
  return fmt::format("{} ({}, {})", name(), what, target().name());
}

}  // namespace kiln::cli
