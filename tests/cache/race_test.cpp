#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <optional>
#include <thread>

#include "cache/lock.hpp"
#include "tests/cache/faults.hpp"
#include "tests/cache/fixture.hpp"

namespace kiln::test::race_test {
namespace {

using namespace std::chrono_literals;

constexpr int racers = 8;

struct RaceFixture : CacheFixture {
  /// Slow enough for the others to arrive, and counted across processes.
  [[nodiscard]] cache::Entry build() const {
    std::ofstream(root.path() / "builds", std::ios::app) << '.';
    std::this_thread::sleep_for(build_time);
    return entry_of(key);
  }

  [[nodiscard]] std::size_t builds() const { return content_of(root.path() / "builds").size(); }

  [[nodiscard]] bool is_served(cache::Store& store) const {
    return store.get(key, accept_all, [&] { return build(); }).entry == entry_of(key);
  }

  void race_processes() {
    cache::Store store = open();
    std::vector<pid_t> children(racers);
    for (pid_t& child : children) child = spawn([&] { return is_served(store); });
    CHECK(std::count_if(children.begin(), children.end(), succeeds) == racers);
  }

  void check_one_valid_entry() const {
    CHECK(files() == Paths{path_of(key)});
    CHECK(list().at(0).entry == entry_of(key));
  }

  /// A lookup of the key must not have to wait for its deadline.
  void check_key_is_unlocked() {
    cache::Store store = open({.lock_deadline = 20s});
    const auto start = std::chrono::steady_clock::now();
    CHECK_FALSE(get(store, key).was_cached);
    CHECK(std::chrono::steady_clock::now() - start < 10s);
  }

  cache::Key key = key_of(1);
  std::chrono::milliseconds build_time = 100ms;
};

TEST_CASE_METHOD(RaceFixture, "processes that want one cold key build it once") {
  race_processes();
  CHECK(builds() == 1);
  check_one_valid_entry();
}

TEST_CASE_METHOD(RaceFixture, "threads that want one cold key build it once") {
  cache::Store store = open();
  std::atomic<int> served = 0;
  std::vector<std::thread> threads(racers);
  for (std::thread& thread : threads) thread = std::thread([&] { served += is_served(store); });
  for (std::thread& thread : threads) thread.join();
  CHECK(served == racers);
  CHECK(builds() == 1);
  check_one_valid_entry();
}

TEST_CASE_METHOD(RaceFixture, "racers succeed from memory when reads and clean-up fail") {
  {
    const Fault read(Call::pread, GENERATE(ENOENT, ESTALE));
    const Fault clean_up(Call::unlink, EBUSY);
    race_processes();
  }
  CHECK(builds() == racers);
  check_one_valid_entry();
}

TEST_CASE_METHOD(RaceFixture, "racers succeed on a file system without locks") {
  const Fault lock(Call::fcntl, ENOLCK);
  race_processes();
  CHECK(builds() == 1);
  check_one_valid_entry();
}

TEST_CASE_METHOD(RaceFixture, "a builder's exception passes through and frees the key") {
  const auto fail = []() -> cache::Entry { throw CompileError("no such kernel"); };
  CHECK(message_of<CompileError>([&] { open().get(key, accept_all, fail); }) == "no such kernel");
  CHECK(files().empty());
  check_key_is_unlocked();
}

TEST_CASE_METHOD(RaceFixture, "a killed builder frees the key and leaves no file") {
  CHECK_FALSE(succeeds(spawn([&] {
    open().get(key, accept_all, [&] {
      cache::Entry entry = build();
      kill(getpid(), SIGKILL);
      return entry;
    });
    return true;
  })));
  CHECK(builds() == 1);
  CHECK(files().empty());
  check_key_is_unlocked();
}

TEST_CASE_METHOD(RaceFixture, "a child forked during a build does not keep the key") {
  pid_t child = -1;
  open().get(key, accept_all, [&] {
    child = spawn([] { return sleep(60) == 0; });
    return entry_of(key);
  });
  REQUIRE(child > 0);
  std::filesystem::remove(path_of(key));
  check_key_is_unlocked();
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

// The deadline is an hour, so these end only if the waiter sees that the holder has stopped.
TEST_CASE_METHOD(RaceFixture, "a holder that is stopped keeps no one waiting") {
  std::optional<Fault> no_locks;
  if (GENERATE(false, true)) no_locks.emplace(Call::fcntl, ENOLCK);
  cache::Store store = open({.lock_deadline = 1h});
  const pid_t holder = spawn([&] {
    // By then it holds both the key and the totals.
    const Fault stop(Call::rename, Fault::stops);
    return is_served(store);
  });
  REQUIRE(has_stopped(holder));
  CHECK(holds_in_a_child([&] {
    // A wait for each of these would outlast the child's 30 seconds.
    for (int other = 2; other < 40; ++other) get(store, key_of(other));
    return is_served(store);
  }));
  kill(holder, SIGCONT);
  CHECK(succeeds(holder));
  CHECK(builds() == 2);
  CHECK(files().size() == 39);
  CHECK(get_afresh(key).was_cached);
}

TEST_CASE_METHOD(RaceFixture, "a build that outlasts the waiters' patience is still done once") {
  std::optional<Fault> no_locks;
  if (GENERATE(false, true)) no_locks.emplace(Call::fcntl, ENOLCK);
  build_time = cache::lock_patience + 1s;
  race_processes();
  CHECK(builds() == 1);
  check_one_valid_entry();
}

TEST_CASE_METHOD(RaceFixture, "a holder whose lock was broken leaves the next holder's alone") {
  const std::filesystem::path path = root.path() / "lock";
  std::optional<cache::FolderLock> first(std::in_place, path, 1h, 1h);
  CHECK_FALSE(first->was_broken());
  const cache::FolderLock second(path, 10ms, 1h);
  CHECK(first->was_broken());
  first.reset();
  CHECK(std::filesystem::exists(path));
}

TEST_CASE_METHOD(RaceFixture, "a stuck builder delays only its key, and only until the deadline") {
  const auto time_to_get = [&](const cache::Key& wanted, std::chrono::milliseconds deadline) {
    cache::Store store = open({.lock_deadline = deadline});
    const auto start = std::chrono::steady_clock::now();
    CHECK(get(store, wanted).entry == entry_of(wanted));
    return std::chrono::steady_clock::now() - start;
  };
  open().get(key, accept_all, [&] {
    CHECK(time_to_get(key_of(2), 20s) < 10s);
    const auto wait = time_to_get(key, 50ms);
    CHECK(wait >= 50ms);
    CHECK(wait < 10s);
    return entry_of(key);
  });
}

}  // namespace
}  // namespace kiln::test::race_test
