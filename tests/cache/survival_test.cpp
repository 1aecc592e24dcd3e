#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <random>
#include <thread>

#include "cache/prune.hpp"
#include "tests/cache/faults.hpp"
#include "tests/cache/fixture.hpp"

namespace kiln::test::survival_test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

enum class Trouble { none, no_locks, skewed_clock, two_builds };

struct Troubled : CacheFixture {
  Troubled() {
    if (trouble == Trouble::no_locks) no_locks.emplace(Call::fcntl, ENOLCK);
  }

  [[nodiscard]] cache::Key key(int number) const {
    cache::Key result = key_of(trouble == Trouble::two_builds ? number / 2 : number);
    if (trouble == Trouble::two_builds)
      result.fields.push_back({"compiler", std::to_string(number % 2)});
    return result;
  }

  /// The store sees other machines' clocks only in the times of files.
  void skew_times() {
    if (trouble != Trouble::skewed_clock) return;
    std::error_code gone;
    for (const auto& file : fs::directory_iterator(folder, gone)) {
      const auto offset = std::chrono::hours(24) * (static_cast<int>(random() % 2001) - 1000);
      fs::last_write_time(file, fs::file_time_type::clock::now() + offset, gone);
    }
  }

  Trouble trouble =
      GENERATE(Trouble::none, Trouble::no_locks, Trouble::skewed_clock, Trouble::two_builds);
  std::optional<Fault> no_locks;
  std::mt19937 random{7};
};

TEST_CASE_METHOD(Troubled, "500 writers that are killed at random points leave nothing bad",
                 "[slow]") {
  CAPTURE(trouble);
  constexpr int keys = 12, at_once = 4;
  constexpr std::array calls{Call::open,   Call::fstat, Call::pread,  Call::pwrite,
                             Call::pwrite, Call::fsync, Call::close,  Call::rename,
                             Call::unlink, Call::fcntl, Call::opendir};
  // A killed process loses nothing that it has written, synced or not.
  const Fault no_sync(Call::fsync, EINVAL);
  // A real lock ends with its holder. A folder in its place would cost each writer a wait.
  cache::Store store = open({.max_entries = 6, .lock_deadline = no_locks ? 20ms : 1h});
  for (int killed = 0; killed < 500;) {
    std::array<pid_t, at_once> writers{};
    for (pid_t& writer : writers) {
      const Call call = calls[random() % calls.size()];
      const int index = static_cast<int>(random() % (call == Call::pwrite ? 20 : 4));
      const int first = static_cast<int>(random() % keys);
      writer = spawn([&] {
        const Fault death(call, Fault::kills, index);
        for (int i = first; i < first + 4; ++i) {
          if (get(store, key(i % keys), 500).entry != entry_of(key(i % keys), 500)) return false;
        }
        return true;
      });
    }
    for (const pid_t writer : writers) {
      int status = -1;
      REQUIRE(waitpid(writer, &status, 0) == writer);
      REQUIRE((status == 0 || status == SIGKILL));
      killed += status == SIGKILL ? 1 : 0;
    }
    for (const cache::Listed& listed : list()) REQUIRE(listed.entry == entry_of(listed.key, 500));
    skew_times();
  }

  for (const fs::path& path : files())
    fs::last_write_time(path, fs::file_time_type::clock::now() - 2h);
  fs::last_write_time(cache::ledger_path(folder), fs::file_time_type::clock::now() - 2h);
  for (int i = 0; i < keys; ++i) {
    CHECK(get(store, key(i), 500).fault.empty());
    CHECK(get(store, key(i), 500).was_cached);
  }
  CHECK(files().size() == list().size());
  CHECK(files().size() <= 6);
}

TEST_CASE_METHOD(Troubled, "32 processes build a cold key once") {
  CAPTURE(trouble);
  cache::Store store = open();
  get(store, key(9));
  skew_times();
  std::array<pid_t, 32> racers{};
  for (int number = 0; pid_t & racer : racers) {
    const cache::Key wanted = key(trouble == Trouble::two_builds ? number++ % 2 : 0);
    const auto build = [&] {
      std::ofstream(root.path() / "builds", std::ios::app) << '.';
      std::this_thread::sleep_for(100ms);
      return entry_of(wanted);
    };
    racer = spawn([&] {
      return store.get(wanted, accept_all, build).entry == entry_of(wanted) && warnings.empty();
    });
  }
  CHECK(std::count_if(racers.begin(), racers.end(), succeeds) == 32);
  const std::size_t keys = trouble == Trouble::two_builds ? 2 : 1;
  CHECK(content_of(root.path() / "builds").size() == keys);
  CHECK(files().size() == 1 + keys);
  for (const cache::Listed& listed : list()) CHECK(listed.entry == entry_of(listed.key));
}

TEST_CASE_METHOD(Troubled, "an entry that is cut or flipped at any offset heals") {
  CAPTURE(trouble);
  cache::Store store = open();
  get(store, key(0));
  get(store, key(1));
  const std::string good = content_of(path_of(key(0)));
  // There is nothing to learn from waiting for the disk a thousand times.
  const Fault no_sync(Call::fsync, EINVAL);
  for (std::size_t offset = 0; offset < good.size(); ++offset) {
    std::string flipped = good;
    flipped[offset] = static_cast<char>(flipped[offset] ^ 1 << offset % 8);
    for (const std::string& bad : {good.substr(0, offset), flipped}) {
      CAPTURE(offset);
      overwrite(path_of(key(0)), bad);
      skew_times();
      const cache::Lookup lookup = get(store, key(0));
      REQUIRE((!lookup.was_cached && lookup.entry == entry_of(key(0))));
      REQUIRE(content_of(path_of(key(0))) == good);
    }
  }
  CHECK(get(store, key(1)).was_cached);
  CHECK(warnings.empty());
}

TEST_CASE_METHOD(CacheFixture, "without locks, a killed builder's key is freed after a wait") {
  const Fault no_locks(Call::fcntl, GENERATE(ENOLCK, ENOSYS));
  CHECK_FALSE(succeeds(spawn([&] {
    const Fault death(Call::pwrite, Fault::kills);
    return get_afresh(key_of(1)).was_cached;
  })));
  const fs::path lock = path_of(key_of(1)).native() + ".lock";
  CHECK(fs::exists(lock));
  cache::Store store = open();
  CHECK(get(store, key_of(1)).entry == entry_of(key_of(1)));
  CHECK_FALSE(fs::exists(lock));
}

TEST_CASE_METHOD(CacheFixture, "an entry from the future is evicted first") {
  cache::Store store = open({.max_entries = 2});
  get(store, key_of(0));
  get(store, key_of(1));
  fs::last_write_time(path_of(key_of(1)), fs::file_time_type::clock::now() + 1000h);
  get(store, key_of(2));
  CHECK(files() == Paths{path_of(key_of(0)), path_of(key_of(2))});
}

TEST_CASE_METHOD(CacheFixture, "what dead writers left is swept, and nothing else") {
  folder = root.path();
  get_afresh(key_of(0));
  const std::string name = path_of(key_of(1)).filename();
  const fs::path dead = root.write(name + ".0123456789abcdef.tmp", "");
  Paths kept{root.write(name + ".tmp", "mine"), root.write(name + ".backup.tmp", "mine"),
             root.write("notes.0123456789abcdef.tmp", "mine"), path_of(key_of(0))};
  fs::create_directory(folder / (name + ".lock"));
  kept.insert(root.write(key_of(3).id() + ".kiln-entry.lock", "mine"));
  for (const auto& file : fs::directory_iterator(folder)) {
    fs::last_write_time(file, fs::file_time_type::clock::now() - 2h);
  }
  kept.insert(root.write(name + ".fedcba9876543210.tmp", "being written"));
  SECTION("by the next writer") {
    get_afresh(key_of(2));
    kept.insert(path_of(key_of(2)));
  }
  SECTION("by pruning") {
    const auto spare_all = [](const cache::Listed&) { return std::string(); };
    CHECK(cache::prune(folder, {.objection = spare_all, .is_dry_run = true}).left_overs == 2);
    CHECK(fs::exists(dead));
    CHECK(cache::prune(folder, {spare_all}).left_overs == 2);
  }
  CHECK(files() == kept);
}

TEST_CASE_METHOD(CacheFixture, "pruning says what it could not remove") {
  get_afresh(key_of(0));
  const Fault busy(Call::unlink, EBUSY);
  const cache::Pruned pruned = cache::prune(folder, {[](const cache::Listed&) { return "old"; }});
  CHECK(pruned.removed.empty());
  CHECK(pruned.kept.entries == 1);
  CHECK_THAT(pruned.faults.at(0), contains("cannot remove '" + path_of(key_of(0)).string()));
}

}  // namespace
}  // namespace kiln::test::survival_test
