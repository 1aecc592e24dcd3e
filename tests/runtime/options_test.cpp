#include <fmt/format.h>
#include <pwd.h>

#include <cstdlib>
#include <optional>

#include "kiln/kiln.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/temporary_folder.hpp"

namespace kiln::test::options_test {
namespace {

class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value, 1);
  }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

Options with(const char* name, const char* value) {
  const Variable variable(name, value);
  return Options::from_environment();
}

TEST_CASE("each variable sets its option") {
  CHECK(with("KILN_CACHE_DIR", "a b").cache_dir == "a b");
  CHECK(with("KILN_CACHE_MAX_ENTRIES", "50").cache_max_entries == 50);
  CHECK(with("KILN_CACHE_SHARED", "1").cache_shared);
  CHECK(with("KILN_REMOTE_CACHE", "redis://cache.example").remote_cache == "redis://cache.example");
  CHECK(with("KILN_BUNDLES", ":a b::c").bundles == std::vector<std::filesystem::path>{"a b", "c"});
  CHECK_FALSE(with("KILN_COMPILE", "never").compile);
  CHECK(with("KILN_COMPILE", "auto").compile);
  CHECK(with("KILN_RECORD", "a").record == "a");
  CHECK(with("KILN_INTERPRET", "1").interpret);
  CHECK_FALSE(with("KILN_INTERPRET", "off").interpret);
  CHECK(with("KILN_LOG", "true").log);
  CHECK(with("KILN_NUM_THREADS", "3").threads == 3);
  CHECK(with("KILN_LIBCUDA", "a.so").libcuda == "a.so");
  CHECK(with("KILN_LIBNVRTC", "b.so").libnvrtc == "b.so");
  CHECK(with("KILN_LIBLLVM", "c.so").libllvm == "c.so");
}

TEST_CASE("a path is expanded as a shell would have") {
  const Variable home("HOME", "/home/ada");
  const Variable job("KILN_TEST_JOB", "7");
  const std::string roots = getpwnam("root")->pw_dir;
  for (const auto& [typed, meant] : std::initializer_list<std::pair<const char*, std::string>>{
           {"~", "/home/ada"},
           {"~/kc/", "/home/ada/kc/"},
           {"~root/kc", roots + "/kc"},
           {"$HOME/kc", "/home/ada/kc"},
           {"/scratch/${KILN_TEST_JOB}/kc", "/scratch/7/kc"},
           {"./~/kc~", "./~/kc~"},
           {"~no such user/kc", "~no such user/kc"},
           {"$KILN_TEST_UNSET/$/${/a$HOME", "$KILN_TEST_UNSET/$/${/a$HOME"}}) {
    CHECK(with("KILN_CACHE_DIR", typed).cache_dir.native() == meant);
  }
  CHECK(with("KILN_BUNDLES", "~/a:~/b").bundles ==
        std::vector<std::filesystem::path>{"/home/ada/a", "/home/ada/b"});
  CHECK(with("KILN_RECORD", "~/a").record == "/home/ada/a");
  CHECK(with("KILN_LIBCUDA", "~/a").libcuda == "/home/ada/a");
  CHECK(with("KILN_LIBNVRTC", "~/a").libnvrtc == "/home/ada/a");
  CHECK(with("KILN_LIBLLVM", "~/a").libllvm == "/home/ada/a");
}

TEST_CASE("paths that a host puts in its options are expanded too") {
  const TemporaryFolder folder;
  const Variable home("HOME", folder.path().c_str());
  float x = 0;
  Runtime({.cache_dir = "~/kc", .record = "~/app.manifest"})
      .parse("kernel fill(x: out f32[n]) { each i in n { x[i] = 1 } }")(
          {Tensor(&x, DType::f32, {1})});
  CHECK(std::filesystem::exists(folder.path() / "kc/kiln-ledger"));
  CHECK(std::filesystem::exists(folder.path() / "app.manifest"));
  CHECK_THAT(message_of<Error>([] { Runtime({.bundles = {"~/absent"}, .compile = false}); }),
             contains(folder.path() / "absent"));
}

TEST_CASE("an empty variable counts as unset") {
  const Variable home("XDG_CACHE_HOME", "/somewhere");
  CHECK(with("KILN_CACHE_DIR", "").cache_dir == "/somewhere/kiln");
  CHECK(with("KILN_CACHE_MAX_SIZE", "").cache_max_size == std::uint64_t{4} << 30);
}

TEST_CASE("a size counts in powers of 1024") {
  for (const auto& [text, bytes] :
       std::initializer_list<std::pair<const char*, std::uint64_t>>{{"123", 123},
                                                                    {"7B", 7},
                                                                    {"2k", 2048},
                                                                    {"500M", 500 << 20},
                                                                    {"1.5 GiB", 3 << 29},
                                                                    {"1TB", 1L << 40}}) {
    CHECK(with("KILN_CACHE_MAX_SIZE", text).cache_max_size == bytes);
  }
}

TEST_CASE("a value that makes no sense is refused by name") {
  const auto check = [](const char* name, std::string_view wanted,
                        std::initializer_list<const char*> values) {
    for (const char* value : values) {
      CHECK(message_of<Error>([&] { with(name, value); }) ==
            fmt::format("{} must be {}, but is '{}'", name, wanted, value));
    }
  };
  check("KILN_CACHE_MAX_SIZE", "a size such as 500M or 2G",
        {"0", "-1", "G", "1.2.3M", "5X", "99999999T"});
  check("KILN_NUM_THREADS", "a whole number from 1 up", {"0", "-2", "1.5", "99999999999"});
  check("KILN_INTERPRET", "0 or 1", {"2", "maybe"});
  check("KILN_COMPILE", "never or auto", {"nevr"});
}

}  // namespace
}  // namespace kiln::test::options_test
