#include <algorithm>
#include <cerrno>
#include <chrono>

#include "tests/cache/faults.hpp"
#include "tests/cache/fixture.hpp"

namespace kiln::test::eviction_test {
namespace {

namespace fs = std::filesystem;

void age(const fs::path& path, int hours) {
  fs::last_write_time(path, fs::file_time_type::clock::now() - std::chrono::hours(hours));
}

TEST_CASE_METHOD(CacheFixture, "limits hold over 200 keys while another process reads") {
  // Small entries meet the limit on entries first, and large ones the limit on bytes.
  const std::size_t padding = GENERATE(100, 40'000);
  cache::Store store = open({.max_bytes = 1 << 20, .max_entries = 50});
  const pid_t parent = getpid();
  const pid_t reader = spawn([&] {
    bool is_right = true;
    int hits = 0;
    while (getppid() == parent && (hits == 0 || !fs::exists(root.path() / "done"))) {
      cache::for_each_entry(folder, [&](const cache::Listed& listed) {
        const cache::Key key = listed.entry.value().key;
        const cache::Lookup lookup = get(store, key, padding);
        is_right = is_right && lookup.entry == entry_of(key, padding) && lookup.fault.empty();
        hits += lookup.was_cached ? 1 : 0;
      });
    }
    return is_right;
  });

  for (int i = 0; i < 200; ++i) CHECK(get(store, key_of(i), padding).fault.empty());
  root.write("done", "");
  CHECK(succeeds(reader));

  std::uint64_t bytes = 0;
  for (const fs::path& path : files()) bytes += fs::file_size(path);
  CHECK(bytes <= 1 << 20);
  CHECK(files().size() <= 50);
  CHECK(files().size() >= 20);
  CHECK(files().size() == list().size());
}

TEST_CASE_METHOD(CacheFixture, "limits hold when processes write different keys at once") {
  std::optional<Fault> no_locks;
  if (GENERATE(false, true)) no_locks.emplace(Call::fcntl, ENOLCK);
  cache::Store store = open({.max_entries = 10});
  std::vector<pid_t> writers(8);
  int first = 0;
  for (pid_t& writer : writers) {
    writer = spawn([&] {
      for (int i = 0; i < 20; ++i) get(store, key_of(first + i));
      return warnings.empty();
    });
    first += 20;
  }
  CHECK(std::count_if(writers.begin(), writers.end(), succeeds) == 8);
  CHECK(files().size() <= 10);
  CHECK(files().size() >= 9);
}

TEST_CASE_METHOD(CacheFixture, "the least recently used entry goes first") {
  cache::Store store = open({.max_entries = 3});
  for (int i = 0; i < 3; ++i) {
    get(store, key_of(i));
    age(path_of(key_of(i)), 10 - i);
  }
  get(store, key_of(0));
  get(store, key_of(3));
  CHECK(files() == Paths{path_of(key_of(0)), path_of(key_of(2)), path_of(key_of(3))});
}

TEST_CASE_METHOD(CacheFixture, "eviction leaves other people's files alone") {
  folder = root.path();
  Paths expected{root.write("notes.txt", "mine"), root.write(key_of(7).id(), "mine"),
                 root.write("mine.kiln-entry", "mine"),
                 root.write(key_of(7).id() + ".kiln-entry.bak", "mine")};
  for (const fs::path& path : expected) age(path, 100);
  fs::create_directory(path_of(key_of(8)));
  fs::create_symlink("notes.txt", path_of(key_of(9)));

  cache::Store store = open({.max_entries = 1});
  for (int i = 0; i < 3; ++i) get(store, key_of(i));
  expected.insert({path_of(key_of(2)), path_of(key_of(8)), path_of(key_of(9))});
  CHECK(files() == expected);
}

TEST_CASE_METHOD(CacheFixture, "a writer with room does not scan the folder") {
  cache::Store store = open({.max_entries = 50});
  for (int i = 0; i <= 50; ++i) get(store, key_of(i));
  REQUIRE(files().size() == 45);

  const Fault scan(Call::opendir, EIO);
  cache::Store newcomer = open({.max_entries = 50});
  for (int i = 100; i < 105; ++i) get(newcomer, key_of(i));
  CHECK(scan.strikes() == 0);
  CHECK(files().size() == 50);
}

TEST_CASE_METHOD(CacheFixture, "a damaged ledger is restored by one scan") {
  cache::Store store = open({.max_entries = 3});
  get(store, key_of(0));
  overwrite(cache::ledger_path(folder), std::string(GENERATE(0, 56, 500), 'x'));
  get(store, key_of(1));
  {
    const Fault scan(Call::opendir, EIO);
    CHECK(get(store, key_of(2)).fault.empty());
  }
  get(store, key_of(3));
  CHECK(files().size() == 3);
}

TEST_CASE_METHOD(CacheFixture, "entries removed by hand cause no eviction") {
  cache::Store store = open({.max_entries = 2});
  get(store, key_of(0));
  get(store, key_of(1));
  fs::remove(path_of(key_of(1)));
  get(store, key_of(2));
  CHECK(files() == Paths{path_of(key_of(0)), path_of(key_of(2))});
}

TEST_CASE_METHOD(CacheFixture, "an entry that cannot fit is served and not stored") {
  cache::Store store = open({.max_bytes = 1000, .max_entries = 1});
  get(store, key_of(0));
  CHECK_THAT(get(store, key_of(1), 1000).fault, contains("the limits are 1000 bytes"));

  const Fault busy(Call::unlink, EBUSY, 0);
  CHECK_THAT(get(store, key_of(2)).fault, contains("cannot remove old entries from"));
  CHECK(files() == Paths{path_of(key_of(0))});
}

}  // namespace
}  // namespace kiln::test::eviction_test
