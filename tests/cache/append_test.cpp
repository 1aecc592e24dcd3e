#include "cache/append.hpp"

#include <algorithm>
#include <cerrno>
#include <csignal>

#include "tests/cache/faults.hpp"
#include "tests/cache/fixture.hpp"

namespace kiln::test::append_test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

struct Text {
  void append(const std::vector<std::string>& lines,
              std::chrono::milliseconds patience = 1h) const {
    cache::append_new_lines(path, {"heading", "older", "(heading)"}, lines, patience);
  }

  TemporaryFolder folder;
  fs::path path = folder.path() / "list";
};

TEST_CASE_METHOD(Text, "lines of many processes stay whole where appends are not atomic") {
  // Every write is also cut in half, and fcntl has no locks.
  const NoAtomicAppend nfs;
  const Fault no_locks(Call::fcntl, ENOLCK);
  const auto line_of = [](int number) { return std::string(100, 'x') + std::to_string(number); };
  std::vector<pid_t> writers;
  for (int writer = 0; writer < 16; ++writer) {
    writers.push_back(spawn([&] {
      for (int i = 0; i < 5; ++i) append({line_of(i), line_of(5 + writer * 5 + i)});
      return true;
    }));
  }
  CHECK(std::count_if(writers.begin(), writers.end(), succeeds) == 16);

  std::multiset<std::string> expected{"heading"}, found;
  for (int number = 0; number < 85; ++number) expected.insert(line_of(number));
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) found.insert(line);
  CHECK(found == expected);
  CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 1);
}

TEST_CASE_METHOD(Text, "a dead writer's lock and half line cost only a wait") {
  append({"one"});
  CHECK_FALSE(succeeds(spawn([&] {
    const Fault death(Call::pwrite, Fault::kills, 1);
    append({"three"});
    return true;
  })));
  REQUIRE(fs::exists(path.string() + ".kiln-lock"));
  append({"one", "three"}, 20ms);
  CHECK(content_of(path) == "heading\none\nthr\nthree\n");
}

TEST_CASE_METHOD(Text, "a stopped writer is passed, and overwrites nothing when it goes on") {
  const NoAtomicAppend nfs;
  append({"one"});
  const pid_t writer = spawn([&] {
    // The first read looks for the lines, and takes 4 calls. The second is under the lock.
    const Fault stop(Call::pread, Fault::stops, 5);
    append({"two"});
    return true;
  });
  REQUIRE(has_stopped(writer));
  CHECK(fs::exists(path.string() + ".kiln-lock"));
  append({"three"}, 20ms);
  kill(writer, SIGCONT);
  CHECK(succeeds(writer));
  CHECK(content_of(path) == "heading\none\nthree\ntwo\n");
}

TEST_CASE_METHOD(Text, "what is in the lock's place is neither removed nor waited for") {
  const bool is_in_folder = GENERATE(false, true);
  if (is_in_folder) fs::create_directory(folder.path() / "list.kiln-lock");
  const fs::path mine =
      folder.write(is_in_folder ? "list.kiln-lock/mine" : "list.kiln-lock", "mine");
  append({"one"});
  CHECK(content_of(path) == "heading\none\n");
  CHECK(content_of(mine) == "mine");
}

TEST_CASE_METHOD(Text, "a line is known whatever ends it, and only if it is whole") {
  overwrite(path, "heading\r\none\r\nand two\n");
  append({"one", "two"});
  CHECK(content_of(path) == "heading\r\none\r\nand two\ntwo\n");
}

TEST_CASE_METHOD(Text, "half a heading is completed") {
  overwrite(path, "head");
  append({"one"});
  CHECK(content_of(path) == "heading\none\n");
}

TEST_CASE_METHOD(Text, "a file of the earlier format is marked once, when it gains a line") {
  overwrite(path, "older\none");
  append({});
  CHECK(content_of(path) == "older\none");
  append({"two"});
  append({"three"});
  CHECK(content_of(path) == "older\none\n(heading)\ntwo\nthree\n");
}

TEST_CASE_METHOD(Text, "text that lacks the heading is left alone") {
  overwrite(path, "import torch\n");
  CHECK_THAT(message_of<Error>([&] { append({"one"}); }), contains("no line says 'heading'"));
  CHECK(content_of(path) == "import torch\n");
}

TEST_CASE_METHOD(Text, "a file that is not text is left alone") {
  const std::string binary("a\0b", 3);
  overwrite(path, binary);
  CHECK_THAT(message_of<Error>([&] { append({"one"}); }), contains("it is not a text file"));
  CHECK(content_of(path) == binary);
}

}  // namespace
}  // namespace kiln::test::append_test
