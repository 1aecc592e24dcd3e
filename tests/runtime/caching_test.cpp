#include <latch>
#include <thread>

#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/mock_gpu.hpp"

namespace kiln::test::caching_test {
namespace {

constexpr std::string_view increment_text =
    "kernel increment<T: int>(x: inout T[*n]) { each i in n { x[i] += 1 } }";

Tensor view_of(int& x, DType dtype = DType::i32) { return {&x, dtype, {}}; }

TEST_CASE("threads that want one key compile it once") {
  const TemporaryFolder folder;
  const bool has_folder = GENERATE(true, false);
  const Runtime runtime({.cache_dir = has_folder ? folder.path() : "", .on_message = [](auto) {}});
  const Kernel shared = runtime.parse(increment_text);
  std::vector<int> counts(8);
  std::latch start(std::ssize(counts));
  {
    std::vector<std::jthread> threads;
    for (int& count : counts) {
      threads.emplace_back(
          [&, kernel = threads.size() % 2 == 0 ? shared : runtime.parse(increment_text)] {
            start.arrive_and_wait();
            for (int i = 0; i < 100; ++i) kernel({view_of(count)});
          });
    }
  }
  CHECK(counts == std::vector<int>(8, 100));
  CHECK(runtime.stats().compiles == 1);
  CHECK(runtime.stats().launches == 800);
}

TEST_CASE("a disk hit needs no LLVM, and a miss without it says what is missing") {
  const TemporaryFolder folder;
  int x = 0;
  Runtime({.cache_dir = folder.path()}).parse(increment_text).prepare({view_of(x)});
  const Runtime bare({.cache_dir = folder.path(), .libllvm = folder.path() / "no-llvm.so"});
  const Kernel increment = bare.parse(increment_text);
  increment({view_of(x)});
  CHECK(x == 1);
  CHECK(bare.stats().disk_hits == 1);
  for (int attempt = 0; attempt < 2; ++attempt) {
    CHECK_THAT(message_of<CompileError>([&] { increment({view_of(x, DType::u32)}); }),
               contains("no-llvm.so"));
  }
}

TEST_CASE_METHOD(MockGpu, "a disk hit needs no NVRTC", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  runtime.parse(increment_text).prepare({tensor(DType::i32, {4})});
  const Runtime bare({.cache_dir = cache.path(),
                      .libcuda = mock.path(),
                      .libnvrtc = cache.path() / "no-nvrtc.so"});
  const Kernel increment = bare.parse(increment_text);
  increment({tensor(DType::i32, {4})});
  CHECK(mock.record().launches.size() == 1);
  CHECK_THAT(message_of<CompileError>([&] { increment({tensor(DType::u32, {4})}); }),
             contains("no-nvrtc.so"));
}

TEST_CASE("a warm call needs neither its runtime nor its cache folder") {
  int x = 0;
  const Kernel increment = [&] {
    const TemporaryFolder folder;
    Kernel kernel = Runtime({.cache_dir = folder.path()}).parse(increment_text);
    kernel.prepare({Tensor(nullptr, DType::i32, {99})});
    return kernel;
  }();
  increment({view_of(x)});
  CHECK(x == 1);
}

TEST_CASE("a runtime with no cache folder warns once") {
  std::vector<std::string> lines;
  const Runtime runtime({.on_message = [&](std::string_view line) { lines.emplace_back(line); }});
  int x = 0;
  for (const DType dtype : {DType::i32, DType::u32})
    runtime.parse(increment_text)({view_of(x, dtype)});
  REQUIRE(lines.size() == 1);
  CHECK_THAT(lines[0],
             contains("kiln: warning: there is no cache folder") && contains("KILN_CACHE_DIR"));
}

TEST_CASE("the log tells a compile from a disk hit, and its handler may call Kiln") {
  const TemporaryFolder folder;
  int x = 0;
  int heard = 0;
  std::vector<std::string> lines;
  for (int process = 0; process < 2; ++process) {
    std::optional<Kernel> increment;
    const auto listen = [&](std::string_view line) {
      lines.emplace_back(line);
      (*increment)({view_of(heard)});
    };
    increment = Runtime({.cache_dir = folder.path(), .log = true, .on_message = listen})
                    .parse(increment_text);
    (*increment)({view_of(x)});
  }
  CHECK(x == 2);
  CHECK(heard == 2);
  REQUIRE(lines.size() == 2);
  CHECK_THAT(lines[0], contains("kiln: compiled increment(x: i32[*]) for x86-64-v"));
  CHECK_THAT(lines[1], contains("kiln: loaded increment(x: i32[*]) for x86-64-v"));
}

TEST_CASE("a kernel that keeps being compiled warns once, and names the cause") {
  const TemporaryFolder folder;
  std::vector<std::string> lines;
  const Runtime runtime({.cache_dir = folder.path(),
                         .on_message = [&](std::string_view line) { lines.emplace_back(line); }});
  const Kernel set = runtime.parse("kernel set(x: out i32[], const to: i32) { x[] = to }");
  int x = 0;
  for (int i = 0; i < 17; ++i) {
    set({view_of(x), i});
    if (i < 8)
      runtime.parse("kernel fixed(x: out i32[]) { x[] = " + std::to_string(i) + "}")({view_of(x)});
    // Like composed optimizers, these share nothing but a name.
    const std::string own = "x" + std::to_string(i);
    if (i < 8)
      runtime.parse("kernel many(" + own + ": out i32[]) {" + own + "[] = 1 }")({view_of(x)});
  }
  REQUIRE(lines.size() == 2);
  CHECK_THAT(lines[0], contains("set keeps being compiled again: argument 'to' has been 0, 1, 2"));
  CHECK_THAT(lines[0], contains("should not be const"));
  CHECK_THAT(lines[1], contains("fixed keeps being compiled again: it has had 8 texts"));

  const Kernel one = runtime.parse("kernel one<T: int>(x: out T[]) { x[] = 1 }");
  std::int64_t room = 0;
  using enum DType;
  for (const DType dtype : {i8, i16, i32, i64, u8, u16, u32, u64}) one({Tensor{&room, dtype, {}}});
  REQUIRE(lines.size() == 3);
  CHECK_THAT(lines[2], contains("u8[]; each dtype and layout has its own binary"));
}

TEST_CASE("asking for a kernel that is not there lists those that are") {
  const Runtime runtime({.interpret = true});
  const std::string_view two = "kernel a() {} kernel b() {}";
  CHECK(runtime.parse(two, "b").signature() == "b()");
  CHECK(message_of<ArgumentError>([&] { return runtime.parse(two); }) ==
        "the text holds several kernels, so name one; it has a, b");
  CHECK(message_of<ArgumentError>([&] { return runtime.parse(two, "c"); }) ==
        "the text has no kernel 'c'; it has a, b");
  CHECK(message_of<CompileError>([&] { return runtime.parse(""); }) == "the text holds no kernel");
  CHECK(message_of<ArgumentError>([&] { return runtime.kernel("adam_w"); }) ==
        "the library has no kernel 'adam_w'; did you mean 'adamw'?");
  const TemporaryFolder empty;
  CHECK_THAT(message_of<Error>([&] { return runtime.load(empty.path() / "gone.kiln"); }),
             contains("gone.kiln': No such file or directory"));
}

}  // namespace
}  // namespace kiln::test::caching_test
