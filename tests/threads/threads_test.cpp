#include <fmt/format.h>

#include <atomic>
#include <latch>
#include <thread>

#include "src/runtime/deploy/manifest_line.hpp"
#include "src/runtime/deploy/precompile.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/mock_gpu.hpp"

namespace kiln::test::threads_test {
namespace {

namespace deploy = runtime::deploy;

constexpr int threads = 16, keys = 10, rounds = 3;
constexpr std::string_view text = R"(
  kernel add(x: inout i32[*n], total: out i32[], const by: i32) {
    each i in n { x[i] += by reduce all = sum(by) }
    total[] = all
  })";

/// Runs `body` on all threads at once, and counts those for which it is true.
template <typename Body>
int count_in_threads(const Body& body) {
  std::atomic<int> count = 0;
  std::latch start(threads);
  std::vector<std::jthread> all;
  for (int thread = 0; thread < threads; ++thread) {
    all.emplace_back([&, thread] {
      start.arrive_and_wait();
      count += body(thread) ? 1 : 0;
    });
  }
  all.clear();
  return count;
}

TEST_CASE("many threads compile, load, record, log and launch at once") {
  deploy::Manifest manifest;
  manifest.add(fmt::format("@a {}\n@a by=0|1|2", deploy::quoted_word(text)), "test", std::nullopt);
  const std::string bundle =
      deploy::build_bundle({}, manifest,
                           {{codegen::Target::host_cpu()}, true, 3, [](auto, auto) {}})
          .bundle;

  const TemporaryFolder folder;
  std::atomic<int> lines = 0;
  const Options options{.cache_dir = folder.path() / "cache",
                        .bundles_in_memory = {std::as_bytes(std::span(bundle))},
                        .record = folder.path() / "manifest",
                        .log = true,
                        .on_message = [&](std::string_view) { ++lines; }};
  const std::array runtimes{Runtime(options), Runtime(options)};
  const std::array shared{runtimes[0].parse(text), runtimes[1].parse(text)};
  CHECK(
      threads == count_in_threads([&](int thread) {
        const Kernel add =
            thread < threads / 2 ? shared[thread % 2] : runtimes[thread % 2].parse(text);
        // Long enough for the pool's workers to share it.
        std::vector<int> x(1 << 17);
        bool is_right = true;
        for (int call = 0; call < rounds * keys; ++call) {
          const int by = (thread + call) % keys;
          int total = -1;
          add({Tensor(x.data(), DType::i32, {std::ssize(x)}), Tensor(&total, DType::i32, {}), by});
          is_right &= total == by * std::ssize(x) && runtimes[0].stats().compiles <= keys;
        }
        return is_right && x == std::vector(x.size(), rounds * keys * (keys - 1) / 2);
      }));
  CHECK(runtimes[0].stats().compiles + runtimes[1].stats().compiles == keys - 3);
  CHECK(lines == 2 * keys);
}

TEST_CASE("many threads compile for GPUs and launch on them at once", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const MockGpu gpu;
  const Kernel add = gpu.runtime.parse(text);
  count_in_threads([&](int thread) {
    int x = 0, total = 0;
    const Device device = Device::cuda(thread % 2);
    for (int call = 0; call < 20; ++call) {
      add({Tensor(&x, DType::i32, {1}, device), Tensor(&total, DType::i32, {}, device),
           (thread + call) % 4});
    }
    return true;
  });
  CHECK(gpu.runtime.stats().compiles == 4);
  CHECK(gpu.mock.record().launches.size() == gpu.runtime.stats().launches);
  CHECK(gpu.runtime.stats().launches >= threads * 20);
}

}  // namespace
}  // namespace kiln::test::threads_test
