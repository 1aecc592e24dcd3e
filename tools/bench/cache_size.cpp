#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <random>

#include "cache/file.hpp"
#include "cache/listing.hpp"
#include "cache/store.hpp"
#include "kiln/detail/internal_error.hpp"
#include "tools/bench/benchmarks.hpp"
#include "tools/cli/measure.hpp"
#include "tools/cli/report.hpp"

namespace kiln::bench {
namespace {

namespace fs = std::filesystem;

/// A cache with Lion's entry, and many more with keys like it and no code.
class Folder {
 public:
  Folder(Options options, std::size_t count) : options_(std::move(options)), count_(count) {
    options_.cache_dir += std::to_string(count);
    load_lion();
    cache::for_each_entry(options_.cache_dir,
                          [&](const cache::Listed& lion) { model_ = lion.key; });
    for (std::size_t i = 1; i < count; ++i) {
      const cache::Entry entry{.key = key(i), .binary = std::string(2000, 'x')};
      cache::File(cache::entry_path(options_.cache_dir, entry.key.id()), O_WRONLY | O_CREAT)
          .write(encode(entry));
    }
  }

  /// From a checked kernel in a new runtime to code that is ready to launch.
  cli::Seconds load_lion() const {
    const Kernel lion = Runtime(options_).kernel("lion");
    const Tensor x(nullptr, DType::f32, {16});
    return cli::wall_time([&] { lion.prepare({x, x, x, 1e-4}); });
  }

  cli::Seconds find_any() {
    cache::Store store({.folder = options_.cache_dir});
    const cache::Key wanted = key(1 + random_() % (count_ - 1));
    return cli::wall_time([&] {
      detail::expect(store.find(wanted, [](const cache::Entry&) { return true; }).has_value(),
                     "a stored key missed");
    });
  }

  /// The CPU time of `kiln cache WORDS`, for each entry.
  [[nodiscard]] cli::Seconds inspect(std::vector<std::string> words) const {
    words.insert(words.begin(),
                 {fs::read_symlink("/proc/self/exe").replace_filename("kiln"), "cache"});
    std::vector<char*> arguments;
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    std::string variable = "KILN_CACHE_DIR=" + options_.cache_dir.native();
    const std::array<char*, 2> environment{variable.data()};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    pid_t child = 0;
    int status =
        posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environment.data());
    posix_spawn_file_actions_destroy(&actions);
    rusage usage{};
    if (status != 0 || wait4(child, &status, 0, &usage) != child || status != 0) {
      throw Error(fmt::format("'{}' failed", fmt::join(words, " ")));
    }
    const auto seconds = [](timeval time) { return time.tv_sec + time.tv_usec * 1e-6; };
    return cli::Seconds(seconds(usage.ru_utime) + seconds(usage.ru_stime)) / count_;
  }

 private:
  [[nodiscard]] cache::Key key(std::size_t number) const {
    cache::Key result = model_;
    result.fields.push_back({"arg.number", std::to_string(number)});
    return result;
  }

  Options options_;
  std::size_t count_;
  cache::Key model_;
  std::mt19937 random_;
};

Result compare(std::string name, cli::Medians times, std::string_view smaller, std::string goal) {
  return {.name = std::move(name),
          .kiln = cli::format_time(times.subject),
          .peer = fmt::format("among {} {}", smaller, cli::format_time(times.peer)),
          .outcome = fmt::format("{:.2f}x", times.subject / times.peer),
          .goal = std::move(goal)};
}

}  // namespace

Results cache_size(const Setting& setting) {
  Folder small(setting.options, 100), middle(setting.options, 10'000),
      large(setting.options, 100'000);
  const auto per_entry = [&](const std::vector<std::string>& words) {
    return cli::alternate(
        1, [&] { return large.inspect(words); }, [&] { return middle.inspect(words); });
  };
  return {compare("hit among 100,000 entries",
                  cli::alternate(
                      201, [&] { return large.load_lion(); }, [&] { return small.load_lion(); }),
                  "100", "<= 1.2x"),
          compare("reading a random one of them",
                  cli::alternate(
                      2001, [&] { return large.find_any(); }, [&] { return small.find_any(); }),
                  "100", ""),
          compare("ls of them, for each", per_entry({"ls"}), "10,000", "about 1x"),
          compare("prune of them, for each", per_entry({"prune", "--max-entries=1"}), "10,000",
                  "about 1x")};
}

}  // namespace kiln::bench
