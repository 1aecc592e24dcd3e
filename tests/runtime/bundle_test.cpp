#include <fmt/format.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <numeric>

#include "cache/bundle.hpp"
#include "src/runtime/deploy/bundles.hpp"
#include "src/runtime/deploy/manifest_line.hpp"
#include "src/runtime/deploy/precompile.hpp"
#include "src/runtime/devices.hpp"
#include "src/runtime/loaded_kernel.hpp"
#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/fork.hpp"
#include "tests/support/mock_gpu.hpp"

namespace kiln::test::bundle_test {
namespace {

namespace deploy = runtime::deploy;
using codegen::Target;

constexpr std::string_view text = R"(
  kernel copy<T: i32 | u32>(x: T[*n], y: out T[*n]) { each i in n { y[i] = x[i] } }
  kernel add(x: i32[m, const w], b: i32[m | 1, w | 1], y: out i32[m, w], const few: bool = m <= 2) {
    grid i in m { let c = column_index(w) y[i, c] = x[i, c] + b[i, c] + select(few, i32(1000), 0) }
  })";

std::string build(std::string_view requests, std::vector<Target> targets, bool is_exact = false) {
  deploy::Manifest manifest;
  manifest.add(fmt::format("@a {}\n{}", deploy::quoted_word(text), requests), "test", std::nullopt);
  return deploy::build_bundle({}, manifest, {std::move(targets), is_exact}).bundle;
}

/// A machine with a bundle, and no cache or compiler.
struct Server {
  explicit Server(const std::string& bundle, const std::filesystem::path& libcuda = {})
      : runtime(
            {.bundles_in_memory = {std::as_bytes(std::span(bundle))},
             .compile = false,
             .log = true,
             .libcuda = libcuda,
             .on_message = [this](std::string_view line) { log += fmt::format("{}\n", line); }}) {}

  std::string log;
  Runtime runtime;
  Kernel copy = runtime.parse(text, "copy"), add = runtime.parse(text, "add");
};

Target target_of(const Backend& backend) {
  return runtime::open_device({}, backend.device())->describe().target;
}

std::vector<int> counting(std::size_t count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

TEST_CASE("layouts and lengths that were never recorded run from a bundle's fallbacks") {
  for (const Backend& backend : Backend::compiled()) {
    INFO(backend.name());
    const Server server(build("@a:copy T=i32 single|list\n@a:add w=4", {target_of(backend)}));
    const Memory x = backend.upload(counting(64)), y = backend.zeros<int>(12),
                 z = backend.zeros<int>(8);
    const auto from = [&](const std::vector<std::int64_t>& shape, int offset = 0) {
      return x.tensor(DType::i32, shape, offset);
    };
    server.copy({from({12}), y.tensor(DType::i32)});
    server.add({from({3, 4}), from({3, 4}), y.tensor(DType::i32, {3, 4})});
    server.add({from({2, 4}), from({2, 4}), z.tensor(DType::i32, {2, 4})});
    CHECK(z.download<int>() == std::vector{1000, 1002, 1004, 1006, 1008, 1010, 1012, 1014});
    CHECK_THAT(server.log, !contains("warning"));

    server.copy(
        {std::vector{from({3, 4}).with_strides({1, 3}), from({2, 2, 2}).with_strides({1, 2, 4})},
         std::vector{y.tensor(DType::i32, {3, 4}), z.tensor(DType::i32, {2, 2, 2})}});
    CHECK(y.download<int>() == std::vector{0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11});
    CHECK(z.download<int>() == std::vector{0, 4, 2, 6, 1, 5, 3, 7});

    server.add({from({3, 4}, 1), from({1, 4}, 20), y.tensor(DType::i32, {3, 4})});
    CHECK(y.download<int>() == std::vector{21, 23, 25, 27, 25, 27, 29, 31, 29, 31, 33, 35});
    server.add({from({2, 4}).with_strides({1, 2}), from({2, 1}, 30), z.tensor(DType::i32, {2, 4})});
    CHECK(z.download<int>() == std::vector{1030, 1032, 1034, 1036, 1032, 1034, 1036, 1038});
    CHECK_THAT(server.log,
               contains("warning: add runs a slower fallback from the bundle in memory") &&
                   contains("x: i32[m,4] unit stride -> i32[m,4],"));
    CHECK(server.runtime.stats().compiles == 0);
  }
}

TEST_CASE("a CPU takes the highest level that it can run, and never a higher one") {
  if (Target::host_cpu().level < 3) SKIP_TEST("this CPU is below x86-64-v3");
  int x = 7, y = 0;
  const auto call_at = [&](Server& server, int level) {
    runtime::Access::of(server.copy).engine().devices.use_cpu_target({.level = level});
    server.copy({Tensor(&x, DType::i32, {}), Tensor(&y, DType::i32, {})});
  };
  Server newest(build("@a:copy T=i32", {{.level = 2}, {.level = 3}}, true));
  call_at(newest, 4);
  CHECK_THAT(newest.log, contains("(target: x86-64-v4 -> x86-64-v3)") && !contains("warning"));

  Server without_amx(build("@a:copy T=i32", {{.level = 3}}, true));
  call_at(without_amx, Target::amx_level);
  CHECK_THAT(without_amx.log, contains("(target: x86-64-v4-amx -> x86-64-v3)"));

  Server older(build("@a:copy T=i32", {{.level = 4}}));
  call_at(older, 3);
  CHECK_THAT(older.log, contains("a slower fallback") && contains("x86-64-v3 -> x86-64-v2"));
  CHECK(y == 7);

  Server without_baseline(build("@a:copy T=i32", {{.level = 4}}, true));
  CHECK_THAT(message_of<CompileError>([&] { call_at(without_baseline, 3); }),
             contains("it differs in target: x86-64-v4 -> x86-64-v3"));
  CHECK_THAT(without_baseline.log,
             contains("has nothing for x86-64-v3, only for x86-64-v4") &&
                 contains("--target x86-64-v3 --target x86-64-v4 --exact -o BUNDLE"));
}

TEST_CASE("a GPU takes its own cubin, or that of an earlier minor version", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const std::string bundle =
      build("@a:copy T=i32", {Target::parse("sm_80"), Target::parse("sm_90")}, true);
  for (const int sm : {80, 89, 90, 75, 100}) {
    CAPTURE(sm);
    const MockCuda mock({{"MOCK_CUDA_SM", sm}});
    const Server server(bundle, mock.path());
    int x = 0, y = 0;
    const auto call = [&] {
      server.copy(
          {Tensor(&x, DType::i32, {}, Device::cuda()), Tensor(&y, DType::i32, {}, Device::cuda())});
    };
    if (sm == 75 || sm == 100) {
      CHECK_THAT(message_of<CompileError>(call), contains(fmt::format("--target sm_{}", sm)));
      CHECK_THAT(server.log,
                 contains(fmt::format("has nothing for sm_{}, only for sm_80, sm_90a", sm)));
    } else {
      call();
      CHECK(mock.record().launches.size() == 1);
      CHECK(server.log.ends_with(sm == 89 ? "(target: sm_89 -> sm_80)\n"
                                          : "from the bundle in memory\n"));
    }
  }
}

TEST_CASE("a Tegra chip's cubin stands in on no other GPU") {
  const auto serves = [](const std::string& built, std::string_view device) {
    return runtime::deploy::target_for({{{"target", built}}}, Target::parse(device)).has_value();
  };
  CHECK(serves("sm_87", "sm_87"));
  CHECK(serves("sm_86", "sm_89"));
  CHECK_FALSE(serves("sm_87", "sm_89"));
}

TEST_CASE("a bundle's entry that does not load costs a warning, and is compiled") {
  const cache::Bundle good(build("@a:copy T=i32", {Target::host_cpu()}, true));
  cache::Entry entry = good.entry(good.items().begin()->second);
  entry.binary = "for another machine";
  const std::string bundle = cache::encode_bundle(good.notes(), good.manifest(), {entry});
  const TemporaryFolder folder;
  std::vector<std::string> lines;
  const Runtime runtime({.cache_dir = folder.path(),
                         .bundles_in_memory = {std::as_bytes(std::span(bundle))},
                         .on_message = [&](std::string_view line) { lines.emplace_back(line); }});
  int x = 7, y = 0;
  runtime.parse(text, "copy")({Tensor(&x, DType::i32, {}), Tensor(&y, DType::i32, {})});
  CHECK(y == 7);
  REQUIRE(lines.size() == 1);
  CHECK_THAT(lines[0],
             contains("in the bundle in memory, entry " + entry.key.id() + " does not load"));
}

/// From now on, a system call that names or reads a file kills this process.
bool forbid_files() {
  std::vector<sock_filter> filter{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const unsigned call : {SYS_open, SYS_openat, SYS_stat, SYS_newfstatat, SYS_statx, SYS_access,
                              SYS_mkdir, SYS_read, SYS_pread64, SYS_socket}) {
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS));
  }
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program{static_cast<unsigned short>(filter.size()), filter.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

TEST_CASE("Lion runs from a bundle, and 10000 warm calls touch no file") {
  const std::string bundle = build("lion P=f32 G=P M=P single|list", {Target::host_cpu()}, true);
  const TemporaryFolder folder;
  const Runtime runtime({.cache_dir = folder.path() / "cache",
                         .bundles = {folder.write("lion", bundle)},
                         .compile = false,
                         .record = folder.path() / "manifest",
                         .threads = 1});
  const Kernel lion = runtime.kernel("lion");
  std::vector<float> weights(500 * 16), ones(weights.size(), 1), momenta(weights.size());
  std::vector<Tensor> p, g, m;
  for (std::size_t i = 0; i < weights.size(); i += 16) {
    p.push_back({&weights[i], DType::f32, {16}});
    g.push_back({&ones[i], DType::f32, {16}});
    m.push_back({&momenta[i], DType::f32, {16}});
  }
  lion({p, g, m, 1});
  CHECK(runtime.stats().launches == 1);
  CHECK_THAT(message_of<CompileError>(
                 [&] { lion.prepare({Tensor(nullptr, DType::f16, {16}), g[0], m[0], 1}); }),
             contains("build it: kiln compile --manifest") &&
                 contains("--request 'lion p=f16 g=f32 m=f32'"));

  constexpr int cannot_filter = 2;
  const pid_t child = fork_child();
  if (child == 0) {
    lion({p[0], g[0], m[0], 1});
    if (!forbid_files()) _exit(cannot_filter);
    for (int i = 0; i < 10'000; ++i) lion({p[0], g[0], m[0], 1});
    _exit(weights[0] == -10'002 ? 0 : 1);
  }
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child);
  if (WIFEXITED(status) && WEXITSTATUS(status) == cannot_filter) SKIP_TEST("there is no seccomp");
  CHECK(status == 0);
}

TEST_CASE("a damaged entry of a bundle is never run, and the rest still is") {
  std::string bundle = build("@a:copy T=i32|u32", {Target::host_cpu()}, true);
  bundle[bundle.size() - 50] ^= 1;
  const Server server(bundle);
  int x = 7, y = 0, failures = 0;
  for (const DType dtype : {DType::i32, DType::u32}) {
    try {
      server.copy({Tensor(&x, dtype, {}), Tensor(&y, dtype, {})});
    } catch (const CompileError& error) {
      CHECK_THAT(error.what(), contains("is damaged: its checksum does not match"));
      ++failures;
    }
  }
  CHECK(failures == 1);
  CHECK(y == 7);
}

}  // namespace
}  // namespace kiln::test::bundle_test
