#include "src/runtime/loaded_kernel.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "ir/settings.hpp"
#include "kiln/detail/text.hpp"
#include "src/runtime/cpu/float_environment.hpp"
#include "src/runtime/interpret.hpp"
#include "src/runtime/interrupt.hpp"
#include "src/runtime/search.hpp"
#include "src/runtime/tune/lookup.hpp"
#include "src/runtime/tune/shapes.hpp"
#include "src/runtime/tune/tuner.hpp"

namespace kiln::runtime {
namespace {

/// The thread's job, or a new one if a message handler has called Kiln from inside a call.
class BorrowedJob {
 public:
  BorrowedJob() : home_(spare()), job_(home_ ? std::move(home_) : std::make_unique<Job>()) {}
  BorrowedJob(const BorrowedJob&) = delete;
  BorrowedJob& operator=(const BorrowedJob&) = delete;
  [[gnu::always_inline]] ~BorrowedJob() { home_.swap(job_); }

  Job& operator*() const { return *job_; }

 private:
  static std::unique_ptr<Job>& spare() {
    thread_local std::unique_ptr<Job> job;
    return job;
  }

  std::unique_ptr<Job>& home_;
  std::unique_ptr<Job> job_;
};

[[gnu::noinline]] const Variant& best_for(const Variant& variant, const signature::Call& call) {
  for (const Variant& tuned : variant.tuned) {
    if (std::ranges::equal(tuned.classes, call.dimensions(0), {}, {}, tune::class_of)) return tuned;
  }
  return variant;
}

void check_workspace(std::string_view kernel, std::size_t needed, const CallOptions& options) {
  if (options.workspace == nullptr) return;
  if (options.workspace_size < needed) {
    throw ArgumentError(fmt::format("{}: this call needs {} bytes of workspace, but got {}", kernel,
                                    needed, options.workspace_size));
  }
  if (reinterpret_cast<std::uintptr_t>(options.workspace) % 16 != 0) {
    throw ArgumentError(
        fmt::format("{}: the workspace's address must be a multiple of 16", kernel));
  }
}

}  // namespace

Variant LoadedKernel::variant_of(const ir::Kernel& kernel, const ir::Specialization& specialization,
                                 Device device) const {
  const auto found = std::make_shared<const Binary*>();
  const auto find = [engine = engine_, specialization, device, found](const ir::Kernel& code) {
    *found = &find_binary(*engine, code, specialization, engine->devices.open(device));
  };
  // Only work that may be abandoned needs a copy of the kernel.
  if (Interrupt::current() == nullptr) {
    find(kernel);
  } else {
    run_abandonable([find, copy = kernel] { find(copy); });
  }
  const Binary& binary = **found;
  OpenDevice& opened = engine_->devices.open(device);
  const DeviceDescription described = opened.describe();
  if (binary.has_checks() && described.target.has_own_memory()) engine_->devices.expect_failures();
  return {specialization, device, &opened, &binary, binary.functions(device), described.processors};
}

const Variant& LoadedKernel::load(const ir::Specialization& specialization, Device device) {
  Variant variant = variant_of(kernel_, specialization, device);
  const deploy::Winners winners =
      tune::find_winners(*engine_, kernel_, specialization, *variant.open_device);
  // Tuning has measured this schedule against the others, which settles what a remark suspects.
  if (winners.empty()) {
    for (const std::string& warning : variant.binary->warnings())
      engine_->messages.warn_once(warning);
  }
  for (const auto& [shapes, choices] : winners) {
    try {
      Variant tuned =
          variant_of(with_choices(kernel_, ir::choices_from(choices)), specialization, device);
      tuned.classes = tune::read_shapes(kernel_, shapes);
      variant.tuned.push_back(std::move(tuned));
    } catch (const Error& error) {
      engine_->messages.warn_once(fmt::format("{} runs untuned for {}: {}", kernel_.name,
                                              detail::printable(shapes), error.what()));
    }
  }
  return variants_.add(signature_.hash(specialization), std::move(variant));
}

void LoadedKernel::plan(Job& job) {
  const signature::Call& call = job.call;
  job.variants.clear();
  for (const ir::Specialization& group : std::span(call.groups).first(call.group_count)) {
    const Variant* variant = variants_.find(signature_.hash(group), group, call.device);
    if (variant == nullptr) variant = &load(group, call.device);
    job.variants.push_back(variant->tuned.empty() ? variant : &best_for(*variant, call));
  }
  job.fill_records(kernel_);
}

void LoadedKernel::run(Kernel::Arguments arguments, const CallOptions& given,
                       const Allocator& allocate) {
  engine_->devices.raise_failure();
  const cpu::FloatEnvironment ieee;
  const BorrowedJob borrowed;
  Job& job = *borrowed;
  signature_.bind(arguments, signature::Purpose::run, job.call);
  if (engine_->options.interpret) [[unlikely]] {
    return interpret(*engine_, kernel_, job.call, given.stream);
  }
  plan(job);
  CallOptions options = given;
  if (const std::size_t size = job.workspace_size(); size > 0) {
    if (allocate) options = {options.stream, allocate(size), size};
    check_workspace(kernel_.name, size, options);
  }
  OpenDevice& device =
      job.variants.empty() ? engine_->devices.open(job.call.device) : *job.variants[0]->open_device;
  engine_->launches.add(device.launch(job, options));
}

std::size_t LoadedKernel::prepare(Kernel::Arguments arguments) {
  const cpu::FloatEnvironment ieee;
  const BorrowedJob borrowed;
  Job& job = *borrowed;
  signature_.bind(arguments, signature::Purpose::describe, job.call);
  if (engine_->options.interpret) return 0;
  plan(job);
  return job.workspace_size();
}

Tuning LoadedKernel::tune(Kernel::Arguments arguments) {
  engine_->devices.raise_failure();
  const cpu::FloatEnvironment ieee;
  signature::Call call;
  signature_.bind(arguments, signature::Purpose::run, call);
  const Options& options = engine_->options;
  const auto refuse = [&](std::string_view why) {
    throw Error(fmt::format("cannot tune {}: {}", kernel_.name, why));
  };
  if (!kernel_.is_tiled()) refuse("only a kernel with a 'grid' has a schedule");
  if (options.interpret) refuse("KILN_INTERPRET is set");
  if (!options.compile) refuse("KILN_COMPILE is never");
  if (options.cache_dir.empty())
    refuse("there is no cache folder to keep the result in; set KILN_CACHE_DIR");

  Tuning result = tune::search(*this, arguments, call);
  const ir::Specialization& specialization = call.specialization(0);
  tune::save_winners(*engine_, kernel_, specialization, engine_->devices.open(call.device),
                     {{tune::describe_shapes(kernel_, call.dimensions(0)), result.settings}});
  // The newer variant hides the older.
  load(specialization, call.device);
  return result;
}

}  // namespace kiln::runtime
