#include <fmt/format.h>

#include "codegen/cpu/image.hpp"
#include "codegen/cpu/llvm.hpp"
#include "kiln/detail/internal_error.hpp"
#include "src/runtime/cpu/device.hpp"
#include "src/runtime/cpu/limits.hpp"
#include "src/runtime/cpu/thread_pool.hpp"

namespace kiln::runtime::cpu {
namespace {

using codegen::Target;

std::string check_cpu(const Options& options) {
  const int threads = available_threads();
  std::string report =
      fmt::format("{}, {} thread{}", Target::host_cpu().name(), threads, threads == 1 ? "" : "s");
  if (const int cpus = ProcessAffinity().count(); threads < cpus) {
    report += fmt::format("\na cgroup's quota allows {} of the {} CPUs", threads, cpus);
  }
  if (options.threads > 0 && options.threads < threads) {
    report += fmt::format("\nKILN_NUM_THREADS limits a kernel to {}", options.threads);
  }
  return report;
}

std::string check_llvm(const Options& options) {
  const auto& llvm = codegen::Llvm::open(options.libllvm);
  const codegen::Image image(
      llvm.compile("define i32 @probe() { ret i32 42 }", Target::host_cpu()).image);
  detail::expect(reinterpret_cast<int (*)()>(image.function("probe"))() == 42,
                 "a compiled function gave the wrong result");
  return fmt::format("LLVM {} at {}", llvm.version(), shown(llvm.path()));
}

}  // namespace

std::vector<Finding> diagnose(const Options& options) {
  Finding processor = examine("cpu", [&] { return check_cpu(options); });
  const Finding compiler = examine("llvm", [&] { return check_llvm(options); });
  processor.is_ready_device = processor.ok && compiler.ok;
  return {processor, compiler};
}

}  // namespace kiln::runtime::cpu
