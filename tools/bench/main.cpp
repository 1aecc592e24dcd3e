// kiln-bench [NAME...]: the named benchmarks, or all but cache-size, which writes 450 MB.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <system_error>

#include "tools/bench/benchmarks.hpp"
#include "tools/cli/errors.hpp"
#include "tools/cli/report.hpp"

namespace kiln::bench {
namespace {

namespace fs = std::filesystem;

struct Benchmark {
  std::string_view name;
  Results (*run)(const Setting&);
  bool needs_gpu = false;
};

constexpr std::array<Benchmark, 5> benchmarks{{{"steps", optimizer_steps},
                                               {"warm-call", warm_call, true},
                                               {"new-key", new_key},
                                               {"disk-hit", disk_hit},
                                               {"cache-size", cache_size}}};

/// Lies beside the user's cache, since /tmp may be in memory, where syncing an entry is free.
class ScratchFolder {
 public:
  explicit ScratchFolder(const fs::path& cache_dir) {
    const fs::path parent = cache_dir.empty() ? fs::temp_directory_path() : cache_dir.parent_path();
    std::string pattern = parent / "kiln-bench-XXXXXX";
    std::error_code ignored;
    fs::create_directories(parent, ignored);
    if (mkdtemp(pattern.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(), "cannot create " + pattern);
    }
    path_ = pattern;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

std::vector<Benchmark> select(const std::vector<std::string_view>& names) {
  if (names.empty()) return {benchmarks.begin(), benchmarks.end() - 1};
  std::vector<Benchmark> selected;
  for (const std::string_view name : names) {
    const auto* found = std::ranges::find(benchmarks, name, &Benchmark::name);
    if (found == benchmarks.end()) {
      throw cli::UsageError(
          "usage: kiln-bench [steps] [warm-call] [new-key] [disk-hit] [cache-size]");
    }
    selected.push_back(*found);
  }
  return selected;
}

int run(const std::vector<Benchmark>& selected) {
  Options options = Options::from_environment();
  options.bundles.clear();
  options.remote_cache.clear();
  const ScratchFolder scratch(options.cache_dir);
  options.cache_dir = scratch.path() / "cache";
  const cli::Processor processor(options, "");
  fmt::print("kiln {} on {}\n\n", version(), processor.description());

  int exit_code = 0;
  std::vector<cli::Row> rows{{"benchmark", "Kiln", "peer", "goal", "result"}};
  for (const Benchmark& benchmark : selected) {
    if (benchmark.needs_gpu && !processor.target().has_own_memory()) {
      rows.push_back({std::string(benchmark.name), "", "", "", "skipped: it needs a GPU"});
      continue;
    }
    try {
      for (const Result& result : benchmark.run({options, processor})) {
        rows.push_back({result.name, result.kiln, result.peer, result.goal, result.outcome});
      }
    } catch (const Error& error) {
      fmt::print(stderr, "{} failed: {}", benchmark.name, cli::printable_lines(error.what()));
      exit_code = cli::exit_failure;
    }
  }
  cli::print_table(rows);
  return exit_code;
}

}  // namespace

std::string_view hand_written(std::string_view name) {
  static const std::map<std::string_view, std::string_view> sources{
#include "bench_sources.inc"
  };
  return sources.at(name);
}

}  // namespace kiln::bench

int main(int argc, char** argv) {
  using namespace kiln;
  try {
    const std::vector<std::string_view> words(argv + 1, argv + argc);
    if (words.size() != 3 || words[0] != bench::first_call_mode) {
      return bench::run(bench::select(words));
    }
    bench::time_first_call(words[1], words[2]);
    return 0;
  } catch (const cli::UsageError& error) {
    std::fputs(cli::printable_lines(error.what()).c_str(), stderr);
    return cli::exit_wrong_call;
  } catch (const std::exception& error) {
    std::fputs(cli::printable_lines(error.what()).c_str(), stderr);
    return cli::exit_failure;
  }
}
