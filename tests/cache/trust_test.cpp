#include <sys/stat.h>

#include "tests/cache/fixture.hpp"

namespace kiln::test::trust_test {
namespace {

namespace fs = std::filesystem;

constexpr uid_t stranger = 54321;

TEST_CASE_METHOD(CacheFixture, "a folder that others can write is used only on request") {
  const auto [mode, owner, group, writers] = GENERATE(
      table<int, uid_t, gid_t, std::string>({{0777, -1, -1, "every user"},
                                             {01777, -1, -1, "every user"},
                                             {0770, -1, stranger, "group 54321"},
                                             {0755, stranger, -1, "its owner, user 54321,"}}));
  get_afresh(key_of(1));
  fs::permissions(folder, static_cast<fs::perms>(mode));
  if (chown(folder.c_str(), owner, group) != 0) SKIP_TEST("only root can give a folder away");

  cache::Store store = open();
  CHECK_FALSE(store.find(key_of(1), accept_all));
  CHECK_FALSE(get(store, key_of(1)).was_cached);
  CHECK(get(store, key_of(2)).entry == entry_of(key_of(2)));
  CHECK(files() == Paths{path_of(key_of(1))});
  REQUIRE(warnings.size() == 1);
  CHECK_THAT(warnings[0],
             contains("since " + writers + " can write") && contains("KILN_CACHE_SHARED=1"));

  cache::Store trusting = open({.is_shared = true});
  CHECK(get(trusting, key_of(1)).was_cached);
}

TEST_CASE_METHOD(CacheFixture, "an entry that others can write is replaced") {
  get_afresh(key_of(1));
  fs::permissions(path_of(key_of(1)), fs::perms::others_write, fs::perm_options::add);
  CHECK_FALSE(get_afresh(key_of(1)).was_cached);
  CHECK(get_afresh(key_of(1)).was_cached);
}

TEST_CASE_METHOD(CacheFixture, "users who opt in fill one folder together") {
  if (geteuid() != 0) SKIP_TEST("only root can be two users");
  folder = root.path();
  fs::permissions(folder, fs::perms::all);
  for (const int user : {0, 1}) {
    CHECK(succeeds(spawn([&] {
      umask(022);
      cache::Store store = open({.is_shared = true});
      return setuid(stranger + user) == 0 && get(store, key_of(0)).was_cached == (user == 1) &&
             get(store, key_of(1 + user)).fault.empty() && warnings.empty();
    })));
  }
  CHECK(files().size() == 3);
}

TEST_CASE_METHOD(CacheFixture, "finding creates nothing") {
  CHECK_FALSE(open().find(key_of(1), accept_all));
  CHECK_FALSE(fs::exists(folder));
}

}  // namespace
}  // namespace kiln::test::trust_test
