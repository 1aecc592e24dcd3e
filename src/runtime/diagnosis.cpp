#include "src/runtime/diagnosis.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <functional>
#include <set>
#include <sstream>
#include <system_error>

#include "cache/redis.hpp"
#include "cache/trust.hpp"
#include "codegen/cpu/image.hpp"
#include "codegen/cpu/llvm.hpp"
#include "codegen/cuda/nvrtc.hpp"
#include "kiln/detail/internal_error.hpp"
#include "kiln/detail/text.hpp"
#include "src/runtime/cpu/limits.hpp"
#include "src/runtime/cpu/thread_pool.hpp"
#include "src/runtime/cuda/driver.hpp"
#include "src/runtime/deploy/bundles.hpp"

namespace kiln::runtime {
namespace {

namespace fs = std::filesystem;
using codegen::Target;

std::string shown(const fs::path& path) { return detail::printable(path.native()); }

/// A check returns a report or throws one: a summary, then a line for each detail.
Finding examine(std::string topic, const std::function<std::string()>& check) {
  Finding finding{.topic = std::move(topic)};
  std::istringstream report;
  try {
    report.str(check());
    finding.ok = true;
  } catch (const std::exception& error) {
    report.str(error.what());
  }
  std::getline(report, finding.summary);
  for (std::string line; std::getline(report >> std::ws, line);) finding.details.push_back(line);
  return finding;
}

std::string check_cpu(const Options& options) {
  const int threads = cpu::available_threads();
  std::string report =
      fmt::format("{}, {} thread{}", Target::host_cpu().name(), threads, threads == 1 ? "" : "s");
  if (const int cpus = cpu::ProcessAffinity().count(); threads < cpus) {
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

std::string check_wsl(const cuda::Driver* driver) {
  if (driver != nullptr) return "the GPU is reached through Windows";
  std::error_code ignored;
  const fs::path library = fs::path(cuda::wsl_driver_folder) / "libcuda.so.1";
  if (!fs::exists("/dev/dxg", ignored)) {
    throw DeviceError(
        "Windows shares no GPU with this system: /dev/dxg is missing\n"
        "fix: run `wsl --update` in Windows, and check that `wsl -l -v` shows version 2");
  }
  if (!fs::exists(library, ignored)) {
    throw DeviceError(
        fmt::format("{} is missing\nfix: {}", shown(library), cuda::driver_install_advice()));
  }
  return fmt::format("Windows offers its driver at {}", shown(library));
}

std::string check_device(const cuda::Driver& driver, int index) {
  const cuda::DeviceInfo& device = driver.device(index);
  const cuda::DeviceScope scope(driver, index);
  std::size_t free = 0;
  std::size_t total = 0;
  driver.check(driver.cuMemGetInfo(&free, &total), "asking for the free memory");
  return fmt::format("{}, {}, {} multiprocessors, {} of {} MiB free",
                     detail::printable(device.name), device.target.name(), device.multiprocessors,
                     free >> 20, total >> 20);
}

std::string check_nvrtc(const Options& options, const cuda::Driver* driver) {
  const auto& nvrtc = codegen::Nvrtc::open(options.libnvrtc, driver ? driver->version() : 0);
  std::set<Target> targets;
  for (int index = 0; driver != nullptr && index < driver->device_count(); ++index) {
    targets.insert(driver->device(index).target);
  }
  if (targets.empty()) targets.insert(Target::for_gpu(8, 0));
  for (const Target& target : targets) (void)nvrtc.compile("__global__ void probe() {}", target);
  return fmt::format("NVRTC {} at {}", nvrtc.version(), shown(nvrtc.path()));
}

std::string check_cache(const Options& options) {
  constexpr std::string_view fix = "fix: set KILN_CACHE_DIR to a folder that you can write";
  if (options.cache_dir.empty()) {
    throw Error(fmt::format("there is no cache folder, so every process compiles anew\n{}", fix));
  }
  std::error_code ignored;
  const fs::path folder = fs::absolute(options.cache_dir, ignored);
  if (const std::string why = cache::why_untrusted(folder); !why.empty() && !options.cache_shared) {
    throw Error(why);
  }
  fs::path nearest = folder;
  while (!fs::exists(nearest, ignored) && nearest.has_relative_path()) {
    nearest = nearest.parent_path();
  }
  if (access((nearest / ".").c_str(), W_OK | X_OK) != 0) {
    const std::string reason = std::generic_category().message(errno);
    throw Error(fmt::format("cannot write to {}: {}\nnew binaries are kept in memory only\n{}",
                            shown(nearest), reason, fix));
  }
  return shown(folder) + (nearest == folder ? "" : ", which the first compile will create");
}

std::string check_bundle(const Options& options, const fs::path& path, const cuda::Driver* driver) {
  const deploy::Bundles bundles({.bundles = {path}, .lower_as = options.lower_as},
                                [](const std::string& why) { throw Error(why); });
  const deploy::OpenBundle& bundle = bundles.all().front();
  const bool has_gpu = driver != nullptr && driver->device_count() > 0;
  const Target target = has_gpu ? driver->device(0).target : Target::host_cpu();
  if (const std::string why = bundle.why_not_for(target); !why.empty()) throw Error(why);
  return fmt::format("{}, built for {}", shown(path),
                     detail::printable(value_of(bundle.content.notes(), "targets")));
}

std::string check_remote(const Options& options) {
  const auto server = cache::redis::Server::parse(options.remote_cache);
  try {
    cache::redis::execute(server, {"GET", "kiln:"});
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}\nfix: check KILN_REMOTE_CACHE", server.name(), error.what()));
  }
  return server.name();
}

}  // namespace

std::vector<Finding> diagnose(const Options& options) {
  std::vector<Finding> findings;
  findings.push_back(examine("cpu", [&] { return check_cpu(options); }));
  findings.push_back(examine("llvm", [&] { return check_llvm(options); }));

  const cuda::Driver* driver = nullptr;
  findings.push_back(examine("driver", [&] {
    driver = &cuda::Driver::open(options.libcuda);
    return fmt::format("CUDA {}.{} at {}", driver->version() / 1000, driver->version() % 1000 / 10,
                       shown(driver->path()));
  }));
  if (cuda::is_wsl()) findings.push_back(examine("wsl2", [&] { return check_wsl(driver); }));
  for (int index = 0; driver != nullptr && index < driver->device_count(); ++index) {
    findings.push_back(
        examine(fmt::format("cuda:{}", index), [&] { return check_device(*driver, index); }));
  }
  findings.push_back(examine("nvrtc", [&] { return check_nvrtc(options, driver); }));
  findings.push_back(examine("cache", [&] { return check_cache(options); }));
  for (const fs::path& path : options.bundles) {
    findings.push_back(examine("bundle", [&] { return check_bundle(options, path, driver); }));
  }
  if (!options.remote_cache.empty())
    findings.push_back(examine("remote", [&] { return check_remote(options); }));
  return findings;
}

}  // namespace kiln::runtime
