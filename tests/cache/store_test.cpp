#include <sys/stat.h>

#include <cstdlib>

#include "tests/cache/faults.hpp"
#include "tests/cache/fixture.hpp"

namespace kiln::test::store_test {
namespace {

namespace fs = std::filesystem;

TEST_CASE_METHOD(CacheFixture, "an entry is built once and kept in one file of a private folder") {
  cache::Store store = open();
  CHECK_FALSE(fs::exists(folder.parent_path()));

  const cache::Lookup cold = get(store, key_of(1));
  CHECK_FALSE(cold.was_cached);
  CHECK(cold.fault.empty());
  CHECK(files() == Paths{path_of(key_of(1))});
  CHECK(fs::status(folder).permissions() == fs::perms::owner_all);

  const cache::Lookup warm = open().get(key_of(1), accept_all, [] {
    FAIL("built again");
    return cache::Entry{};
  });
  CHECK(warm.was_cached);
  CHECK(warm.entry == entry_of(key_of(1)));
  CHECK(warnings.empty());
}

TEST_CASE_METHOD(CacheFixture, "a hit takes no lock and writes no data") {
  get_afresh(key_of(1));
  const Fault lock(Call::fcntl, EIO);
  const Fault write(Call::pwrite, EIO);
  CHECK(get_afresh(key_of(1)).was_cached);
  CHECK(lock.strikes() + write.strikes() == 0);
}

TEST_CASE("a store without a folder builds every time and is silent") {
  cache::Store store({.warn = [](std::string_view warning) { FAIL(warning); }});
  get(store, key_of(1));
  const cache::Lookup lookup = get(store, key_of(1));
  CHECK(lookup.entry == entry_of(key_of(1)));
  CHECK_FALSE(lookup.was_cached);
  CHECK(lookup.fault.empty());
}

TEST_CASE_METHOD(CacheFixture, "another compiler, kernel or target is a miss") {
  const cache::Key key{{{"compiler", "a"}, {"code", "a"}, {"target", "x86-64-v4"}}};
  get_afresh(key);
  cache::Key other = key;
  other.fields[GENERATE(0, 1, 2)].value = "other";

  const cache::Lookup lookup = get_afresh(other);
  CHECK_FALSE(lookup.was_cached);
  CHECK(lookup.entry == entry_of(other));
  CHECK(get_afresh(key).was_cached);
}

TEST_CASE_METHOD(CacheFixture, "keys with equal ids each get their own binary") {
  const EqualIds collide;
  const cache::Key first{{{"arg.a", "1"}, {"arg.b", "23"}}};
  const cache::Key second{{{"arg.a", "12"}, {"arg.b", "3"}}};
  for (const cache::Key& key : {first, second, second, first}) {
    CHECK(get_afresh(key).entry == entry_of(key));
  }
  CHECK(files().size() == 1);
}

TEST_CASE_METHOD(CacheFixture, "an entry that does not load here is tried once and replaced") {
  get_afresh(key_of(1));
  int tries = 0;
  const cache::Lookup lookup = open().get(
      key_of(1), [&](const cache::Entry&) { return ++tries == 0; },
      [] { return cache::Entry{.binary = "for this driver"}; });
  CHECK_FALSE(lookup.was_cached);
  CHECK(tries == 1);
  CHECK(get_afresh(key_of(1)).entry.binary == "for this driver");
}

TEST_CASE_METHOD(CacheFixture, "a damaged entry is reported, never offered, and replaced") {
  const cache::Key key = key_of(1);
  get_afresh(key);
  const std::string good = content_of(path_of(key));
  const auto [damaged, problem] = GENERATE_COPY(table<std::string, std::string>({
      {"", "it is cut short at 0 bytes"},
      {good.substr(0, good.size() / 2), "its checksum does not match"},
      {std::string(good).replace(good.size() - 40, 1, "?"), "its checksum does not match"},
      {std::string(good.size(), '\0'), "it does not start with 'kiln-ent'"},
      {cache::encode(entry_of(key_of(2))), "it holds the entry " + key_of(2).id()},
  }));
  overwrite(path_of(key), damaged);
  CHECK(list().at(0).problem == problem);
  CHECK_FALSE(list().at(0).entry);

  const auto never = [](const cache::Entry&) {
    FAIL("a damaged entry was offered");
    return true;
  };
  CHECK_FALSE(open().get(key, never, [&] { return entry_of(key); }).was_cached);
  CHECK(content_of(path_of(key)) == good);
  CHECK(warnings.empty());
}

TEST_CASE_METHOD(CacheFixture, "a huge file or a pipe in an entry's place is not read") {
  get_afresh(key_of(1));
  fs::resize_file(path_of(key_of(1)), std::uint64_t{1} << 36);
  CHECK(list().at(0).problem == "it has 68719476736 bytes, and the limit is 1073741824");
  REQUIRE(mkfifo(path_of(key_of(2)).c_str(), 0600) == 0);
  for (const cache::Key& key : {key_of(1), key_of(2)}) {
    CHECK_FALSE(get_afresh(key).was_cached);
    CHECK(get_afresh(key).was_cached);
  }
}

TEST_CASE_METHOD(CacheFixture, "a listing describes entries in order and does not use them") {
  CHECK(list().empty());
  for (int i = 0; i < 5; ++i) get_afresh(key_of(i));
  overwrite(folder / "notes.txt", "mine");

  const std::vector<cache::Listed> all = list();
  REQUIRE(all.size() == 5);
  std::string previous;
  for (const cache::Listed& listed : all) {
    CHECK(std::exchange(previous, listed.id) < listed.id);
    CHECK(listed.entry == cache::decode(content_of(listed.path)));
    CHECK(listed.bytes == fs::file_size(listed.path));
    CHECK(listed.last_used == std::chrono::file_clock::to_sys(fs::last_write_time(listed.path)));
  }
  CHECK(list().at(0).last_used == all[0].last_used);

  const Fault fault(Call::opendir, EACCES);
  CHECK(message_of<Error>([&] { return list(); }) ==
        "cannot list '" + folder.string() + "': Permission denied");
}

TEST_CASE("the default folder follows XDG_CACHE_HOME, then HOME") {
  const auto gives = [](const char* xdg, const char* home, const fs::path& expected) {
    return succeeds(spawn([&] {
      clearenv();
      if (xdg != nullptr) setenv("XDG_CACHE_HOME", xdg, 1);
      if (home != nullptr) setenv("HOME", home, 1);
      return cache::default_folder() == expected;
    }));
  };
  CHECK(gives("/xdg", "/home/a", "/xdg/kiln"));
  CHECK(gives(nullptr, "/home/a", "/home/a/.cache/kiln"));
  CHECK(gives("~/xdg", "/home/a", "/home/a/xdg/kiln"));
  CHECK(gives("relative", "/home/a", "/home/a/.cache/kiln"));
  CHECK(gives("", "", ""));
  CHECK(gives(nullptr, nullptr, ""));
}

}  // namespace
}  // namespace kiln::test::store_test
