#include "src/runtime/cpu/thread_pool.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <map>
#include <stdexcept>
#include <thread>
#include <vector>

#include "src/runtime/cpu/float_environment.hpp"
#include "src/runtime/cpu/limits.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/fork.hpp"
#include "tests/support/temporary_folder.hpp"

namespace kiln::test::thread_pool_test {
namespace {

using namespace runtime::cpu;

constexpr unsigned flushing_and_truncating = 0x1f80 | 0x8040 | 0x6000;

bool covers_once(std::int64_t count, int max_threads = 0) {
  std::vector<int> visits(count);
  parallel_for(count, max_threads, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t i = first; i < last; ++i) ++visits[i];
  });
  return std::count(visits.begin(), visits.end(), 1) == count;
}

/// Runs `action` on a worker, by holding the caller's item until the other one is done.
template <typename Action>
void on_a_worker(const Action& action) {
  const auto caller = std::this_thread::get_id();
  std::atomic<bool> done = false;
  parallel_for(2, 2, [&](std::int64_t, std::int64_t) {
    if (std::this_thread::get_id() != caller && !done.exchange(true)) action();
    while (!done) std::this_thread::yield();
  });
}

int quota_with(const std::map<std::string, std::string>& files) {
  const TemporaryFolder root;
  for (const auto& [name, content] : files) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    root.write(name, content);
  }
  return cgroup_cpu_quota(root.path()).value_or(0);
}

}  // namespace

TEST_CASE("parallel_for visits each item once") {
  const int count = GENERATE(0, 1, 2, 3, 1000, 100'003);
  CHECK(covers_once(count, GENERATE(0, 1, 2, 1000)));
}

TEST_CASE("parallel_for counts past 2^32") {
  std::atomic<std::int64_t> total = 0;
  parallel_for(INT64_MAX, 0, [&](std::int64_t first, std::int64_t last) { total += last - first; });
  CHECK(total == INT64_MAX);
}

TEST_CASE("concurrent and nested calls all finish") {
  std::atomic<int> right = 0;
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      parallel_for(500, 0, [&](std::int64_t first, std::int64_t last) {
        for (std::int64_t i = first; i < last; ++i) right += covers_once(100);
      });
    });
  }
  for (std::thread& caller : callers) caller.join();
  CHECK(right == 2000);
}

TEST_CASE("a worker's exception reaches the caller") {
  if (available_threads() < 2) SKIP_TEST("there is one CPU");
  CHECK(message_of<std::runtime_error>(
            [] { on_a_worker([] { throw std::runtime_error("lost"); }); }) == "lost");
  CHECK(covers_once(1000));
}

TEST_CASE("a child forked while another thread is inside the pool gets workers of its own") {
  if (available_threads() < 2) SKIP_TEST("there is one CPU");
  std::atomic<int> inside = 0;
  std::atomic<bool> forked = false;
  std::thread caller([&] {
    parallel_for(2, 0, [&](std::int64_t, std::int64_t) {
      ++inside;
      while (!forked) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    });
  });
  while (inside < 2) std::this_thread::yield();
  CHECK(holds_in_a_child([] {
    on_a_worker([] {});
    return covers_once(1000);
  }));
  forked = true;
  caller.join();
}

TEST_CASE("workers have a large stack, no signals and none of the host's float modes") {
  if (available_threads() < 2) SKIP_TEST("there is one CPU");
  CHECK(holds_in_a_child([] {
    _mm_setcsr(flushing_and_truncating);
    sigset_t blocked;
    std::size_t stack = 0;
    unsigned modes = 0;
    on_a_worker([&] {
      pthread_attr_t attributes;
      pthread_getattr_np(pthread_self(), &attributes);
      pthread_attr_getstacksize(&attributes, &stack);
      pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
      modes = _mm_getcsr() & ~0x3fU;
    });
    return stack >= 8 << 20 && sigismember(&blocked, SIGINT) == 1 && modes == 0x1f80;
  }));
}

TEST_CASE("a float environment keeps subnormals, then gives the host its modes back") {
  const unsigned original = _mm_getcsr();
  const volatile float smallest_normal = 0x1p-126F;
  volatile float half = 0;
  _mm_setcsr(flushing_and_truncating);
  {
    const FloatEnvironment environment;
    half = smallest_normal / 2;
  }
  const unsigned restored = _mm_getcsr();
  _mm_setcsr(original);
  CHECK(float{half} == 0x1p-127F);
  CHECK(restored == flushing_and_truncating);
}

TEST_CASE("the pool's size follows CPU affinity") {
  CHECK(holds_in_a_child([] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    return sched_setaffinity(0, sizeof one, &one) == 0 && available_threads() == 1;
  }));
}

TEST_CASE("the tightest cgroup quota counts, rounded up") {
  CHECK(quota_with({}) == 0);
  CHECK(quota_with({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "max 100000\n"}}) ==
        0);
  CHECK(quota_with({{"proc/self/cgroup", "0::/pod/job\n"},
                    {"sys/fs/cgroup/pod/cpu.max", "250000 100000\n"},
                    {"sys/fs/cgroup/pod/job/cpu.max", "800000 100000\n"}}) == 3);
  CHECK(quota_with({{"proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}) == 1);
  CHECK(quota_with({{"proc/self/cgroup", "1:cpu:/\n"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}) == 0);
}

}  // namespace kiln::test::thread_pool_test
