#include <sys/resource.h>

#include <cerrno>
#include <system_error>

#include "tests/cache/faults.hpp"
#include "tests/cache/fixture.hpp"

namespace kiln::test::fault_test {
namespace {

namespace fs = std::filesystem;

/// Root ignores permissions, so a test of them must leave it.
bool become_unprivileged() {
  constexpr uid_t nobody = 65534;
  return geteuid() != 0 || (setgid(nobody) == 0 && setuid(nobody) == 0);
}

TEST_CASE("no single failing call fails a lookup or leaves a bad file") {
  const Call call =
      GENERATE(Call::open, Call::fstat, Call::pread, Call::pwrite, Call::fsync, Call::close,
               Call::rename, Call::unlink, Call::mkdir, Call::fcntl, Call::opendir);
  const int error_number = GENERATE(EBUSY, ENOENT, ESTALE, ENOSPC, EDQUOT, EINTR);
  int index = 0;
  for (bool has_struck = true; has_struck; ++index) {
    CAPTURE(call, error_number, index);
    CacheFixture cache;
    cache::Store store = cache.open({.max_entries = 1});
    {
      // A first entry, a hit, and a miss that evicts.
      const Fault fault(call, error_number, index);
      for (const int n : {1, 1, 2}) CHECK(get(store, key_of(n)).entry == entry_of(key_of(n)));
      has_struck = fault.strikes() > 0;
    }
    CHECK(cache.warnings.size() <= 1);
    CHECK(cache.list().size() == cache.files().size());
    for (const cache::Listed& listed : cache.list()) CHECK(listed.problem.empty());
    get(store, key_of(2));
    CHECK(get(store, key_of(2)).was_cached);
  }
  CHECK(index > 1);
}

TEST_CASE_METHOD(CacheFixture, "a full disk costs one warning and leaves no partial file") {
  const auto [call, operation] = GENERATE(table<Call, std::string>(
      {{Call::pwrite, "write"}, {Call::fsync, "sync"}, {Call::close, "close"}}));
  const int error_number = GENERATE(ENOSPC, EDQUOT);
  const Fault fault(call, error_number);
  cache::Store store = open();
  for (const cache::Key& key : {key_of(1), key_of(2)}) {
    const cache::Lookup lookup = get(store, key);
    CHECK(lookup.entry == entry_of(key));
    CHECK_THAT(lookup.fault, contains("cannot " + operation + " '" + path_of(key).string()));
    CHECK_THAT(lookup.fault, contains(std::generic_category().message(error_number)));
  }
  REQUIRE(warnings.size() == 1);
  CHECK_THAT(warnings[0], contains("KILN_CACHE_DIR"));
  CHECK(files().empty());
}

TEST_CASE_METHOD(CacheFixture, "an I/O error deletes nothing") {
  get_afresh(key_of(1));
  {
    const Fault read(Call::pread, EIO);
    const Fault write(Call::pwrite, EIO);
    CHECK_FALSE(get_afresh(key_of(1)).was_cached);
    CHECK_THAT(list().at(0).problem, contains("cannot read"));
  }
  CHECK(get_afresh(key_of(1)).was_cached);
}

TEST_CASE_METHOD(CacheFixture, "an entry that stays unreadable is worth a warning") {
  get_afresh(key_of(1));
  const Fault read(Call::pread, EIO);
  CHECK(get_afresh(key_of(1)).fault.empty());
  REQUIRE(warnings.size() == 1);
  CHECK_THAT(warnings[0], contains("cannot read '" + path_of(key_of(1)).string()));
}

TEST_CASE_METHOD(CacheFixture, "a limit on file size does not kill the process") {
  CHECK(succeeds(spawn([&] {
    const rlimit limit{100, 100};
    return setrlimit(RLIMIT_FSIZE, &limit) == 0 &&
           get_afresh(key_of(1)).fault.ends_with("File too large");
  })));
  CHECK(files().empty());
}

TEST_CASE_METHOD(CacheFixture, "a file in the folder's place is named in printable form") {
  folder = root.write("clear\x1b[2J", "mine");
  CHECK_THAT(get_afresh(key_of(1)).fault, contains("clear\\x1b[2J/kiln-ledger': Not a directory"));
  CHECK(content_of(folder) == "mine");
}

TEST_CASE_METHOD(CacheFixture, "an unwritable home costs one warning") {
  fs::permissions(root.path(), fs::perms{0555});
  CHECK(succeeds(spawn([&] {
    cache::Store store = open();
    return become_unprivileged() && get(store, key_of(1)).fault.ends_with("Permission denied") &&
           get(store, key_of(2)).entry == entry_of(key_of(2)) && warnings.size() == 1 &&
           warnings[0].find("KILN_CACHE_DIR") != std::string::npos;
  })));
  fs::permissions(root.path(), fs::perms::owner_all);
}

TEST_CASE_METHOD(CacheFixture, "entries in a read-only folder still hit") {
  folder = root.path();
  get_afresh(key_of(1));
  for (const auto& file : fs::directory_iterator(folder)) fs::permissions(file, fs::perms{0444});
  fs::permissions(folder, fs::perms{0555});
  CHECK(succeeds(spawn([&] {
    return become_unprivileged() && get_afresh(key_of(1)).was_cached && warnings.empty() &&
           !get_afresh(key_of(2)).fault.empty();
  })));
  fs::permissions(folder, fs::perms::owner_all);
}

}  // namespace
}  // namespace kiln::test::fault_test
