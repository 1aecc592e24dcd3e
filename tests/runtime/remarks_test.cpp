#include <fmt/format.h>

#include <tuple>

#include "src/runtime/deploy/manifest_line.hpp"
#include "src/runtime/deploy/precompile.hpp"
#include "src/runtime/grid_notes.hpp"
#include "tests/runtime/crowded.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/mock_gpu.hpp"

namespace kiln::test::remarks_test {
namespace {

struct Listener : MockGpu {
  std::vector<std::string> lines;

  /// As in a new process, with the same cache folder.
  Runtime start(const std::vector<std::filesystem::path>& bundles = {}) {
    return Runtime({.cache_dir = cache.path(),
                    .bundles = bundles,
                    .libcuda = mock.path(),
                    .on_message = [this](std::string_view line) { lines.emplace_back(line); }});
  }

  void call(const Kernel& crowded, int height) {
    crowded({tensor(DType::f32, {256, 128}), tensor(DType::f32, {height, 128})});
  }
};

TEST_CASE_METHOD(Listener, "a heavy spill warns once, at the grid's line in the caller's text",
                 "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Runtime first = start();
  call(first.parse(crowded_text), 4);
  CHECK(lines.empty());
  for (int parse = 0; parse < 2; ++parse) call(first.parse(crowded_text), 64);
  REQUIRE(lines.size() == 1);
  CHECK(lines[0].starts_with("kiln: warning: <text>:3:3: this grid spills "));
  CHECK_THAT(lines[0], contains("\n    3 |   grid i in 1 schedule warps = 1 {\n") &&
                           contains("\nnote: use smaller tiles"));

  const Runtime second = start();
  call(second.parse(fmt::format("// A comment\n{}", crowded_text)), 64);
  CHECK(second.stats().compiles == 0);
  REQUIRE(lines.size() == 2);
  CHECK(lines[1].starts_with("kiln: warning: <text>:4:3: this grid spills "));
}

TEST_CASE("an earlier GPU's binary from a bundle warns too", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  namespace deploy = runtime::deploy;
  Listener gpu{{MockCuda({{"MOCK_CUDA_SM", 86}})}};
  deploy::Manifest manifest;
  manifest.add(fmt::format("@a {}\n@a height=64", deploy::quoted_word(crowded_text)), "test", {});
  const deploy::Build build = deploy::build_bundle(
      {}, manifest, {.targets = {codegen::Target::parse("sm_80")}, .is_exact = true});
  const Runtime served = gpu.start({gpu.cache.write("app.kilnbundle", build.bundle)});
  gpu.call(served.parse(crowded_text), 64);
  CHECK(served.stats().compiles == 0);
  REQUIRE(gpu.lines.size() == 1);
  CHECK(gpu.lines[0].starts_with("kiln: warning: <text>:3:3: this grid spills "));
}

TEST_CASE_METHOD(Listener, "tuning does not warn, nor does a kernel that has been tuned",
                 "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  // Tuning copies its tensors, and the mock's memory is the host's.
  std::vector<float> x(256 * 128), y(64 * 128);
  start()
      .parse(crowded_text)
      .tune({Tensor(x.data(), DType::f32, {256, 128}, Device::cuda()),
             Tensor(y.data(), DType::f32, {64, 128}, Device::cuda())});
  call(start().parse(crowded_text), 64);
  CHECK(lines.empty());
}

TEST_CASE_METHOD(Listener,
                 "the library's kernels do not warn of tiles that the caller cannot choose",
                 "[mock][slow]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const auto [dtype, dim] = GENERATE(std::pair(DType::bf16, 128), std::pair(DType::f32, 256));
  const Tensor heads(nullptr, dtype, {4, 8, 2048, dim}, Device::cuda());
  const Runtime listened = start();
  listened.kernel("attention").prepare({heads, heads, heads, heads});
  CHECK(listened.stats().compiles == 1);
  CHECK(lines.empty());
}

TEST_CASE("a spill is a warning from 256 bytes on, and serialized wgmma is a remark") {
  const auto remarks_for = [](const codegen::Resources& resources) {
    codegen::GridReport grid;
    add_resources(grid, resources);
    return grid.remarks;
  };
  CHECK(remarks_for({.registers = 255}).empty());
  CHECK_FALSE(remarks_for({.spill_bytes = 252}).at(0).is_warning);
  CHECK(remarks_for({.spill_bytes = 256}).at(0).is_warning);
  const codegen::Remark serialized = remarks_for({.serialization = "too few registers"}).at(0);
  CHECK_FALSE(serialized.is_warning);
  CHECK_THAT(to_text(serialized, "remark: "),
             contains("remark: this grid's wgmma instructions are serialized") &&
                 contains("ptxas says: too few registers"));
}

TEST_CASE("an entry's notes keep the whole of each grid's report") {
  const ir::SourceFile file{"/home/ada/gemm.kiln", "kernel k() {\n  let a: b = c\n}"};
  const codegen::GridReport written{
      .function = "k_stage1",
      .location = {&file, 0, 6, 1},
      .back_end = "TMA and wgmma",
      .layouts = {"one", "two"},
      .dots = {"a dot"},
      .buffers = {"a buffer"},
      .roles = {"producer", "consumer"},
      .stages = 4,
      .threads = 384,
      .shared_bytes = 1024,
      .remarks = {{{&file, 19, 4, 2}, "slow", "hurry", true}, {{}, "odd"}},
      .resources = codegen::Resources{168, 8, 16, 32, "why", 2}};
  std::vector<cache::Field> notes{{"toolchain", "NVRTC"}};
  runtime::add_grid_notes(written, notes);
  runtime::add_grid_notes({.function = "k_stage3", .back_end = "CPU"}, notes);
  const runtime::NotedGrids noted(notes);
  REQUIRE(noted.grids().size() == 2);
  CHECK_FALSE(noted.grids()[1].resources);
  const codegen::GridReport& read = noted.grids()[0];
  const auto facts = [](const codegen::GridReport& grid) {
    const codegen::Resources& used = grid.resources.value();
    return std::tie(grid.function, grid.back_end, grid.layouts, grid.dots, grid.buffers, grid.roles,
                    grid.stages, grid.threads, grid.shared_bytes, used.registers, used.spill_bytes,
                    used.stack_bytes, used.static_shared_bytes, used.serialization, used.occupancy);
  };
  CHECK(facts(read) == facts(written));
  CHECK(read.location.to_string() == "gemm.kiln:1:1");
  REQUIRE(read.remarks.size() == 2);
  CHECK(to_text(read.remarks[0], "remark: ") ==
        "gemm.kiln:2:7: remark: slow\n    2 |   let a: b = c\n      |       ^~~~\nnote: hurry");
  CHECK(read.remarks[0].is_warning);
  CHECK(to_text(read.remarks[1], "remark: ") == "<generated>: remark: odd");
}

}  // namespace
}  // namespace kiln::test::remarks_test
