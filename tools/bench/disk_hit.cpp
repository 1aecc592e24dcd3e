#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "kiln/detail/internal_error.hpp"
#include "src/runtime/buffer.hpp"
#include "tools/bench/benchmarks.hpp"
#include "tools/cli/measure.hpp"
#include "tools/cli/report.hpp"

namespace kiln::bench {
namespace {

namespace fs = std::filesystem;

/// On a GPU each process spends about a second on its context.
constexpr int disk_hit_rounds = 5;

struct FirstCall {
  double seconds = 0;
  Stats stats;
};

fs::path report_path(const fs::path& cache_dir) { return cache_dir.parent_path() / "first-call"; }

FirstCall in_new_process(const Setting& setting) {
  std::array<std::string, 4> words{fs::read_symlink("/proc/self/exe"), std::string(first_call_mode),
                                   setting.options.cache_dir, setting.processor.name()};
  std::array<char*, 5> arguments{words[0].data(), words[1].data(), words[2].data(),
                                 words[3].data()};
  pid_t child = 0;
  int status = 0;
  FirstCall call;
  if (posix_spawn(&child, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0 ||
      waitpid(child, &status, 0) != child || status != 0 ||
      !(std::ifstream(report_path(setting.options.cache_dir)) >> call.seconds >>
        call.stats.compiles >> call.stats.disk_hits)) {
    throw Error("the process that times a first call failed");
  }
  return call;
}

}  // namespace

void time_first_call(const fs::path& cache_dir, std::string_view device) {
  Options options = Options::from_environment();
  options.cache_dir = cache_dir;
  const cli::Processor processor(options, device);
  constexpr std::int64_t elements = 1024;
  const runtime::Buffer memory(processor.opened(), 3 * elements * sizeof(float));
  auto* const data = static_cast<float*>(memory.data());
  const auto tensor = [&](std::int64_t i) {
    return Tensor(data + i * elements, DType::f32, {elements}, processor.device());
  };

  std::optional<Runtime> runtime;
  const cli::Seconds time = cli::wall_time([&] {
    runtime.emplace(options).kernel("lion").prepare({tensor(0), tensor(1), tensor(2), 1e-4});
  });
  const Stats stats = runtime->stats();
  std::ofstream(report_path(cache_dir))
      << time.count() << ' ' << stats.compiles << ' ' << stats.disk_hits << '\n';
}

Results disk_hit(const Setting& setting) {
  const cli::Sampler cold = [&] {
    fs::remove_all(setting.options.cache_dir);
    const FirstCall call = in_new_process(setting);
    detail::expect(call.stats.compiles == 1, "an empty cache did not cost one compile");
    return cli::Seconds(call.seconds);
  };
  const cli::Sampler warm = [&] {
    const FirstCall call = in_new_process(setting);
    detail::expect(call.stats.compiles == 0 && call.stats.disk_hits == 1, "a stored key missed");
    return cli::Seconds(call.seconds);
  };
  // The peer goes first, and so fills the cache for the first hit.
  const cli::Medians medians = cli::alternate(disk_hit_rounds, warm, cold);
  return {{.name = "disk hit, new process",
           .kiln = cli::format_time(medians.subject),
           .peer = "compiling " + cli::format_time(medians.peer),
           .outcome = fmt::format("1/{:.0f}", medians.peer / medians.subject),
           .goal = "<= 1/25"}};
}

}  // namespace kiln::bench
