#include "tests/support/mock_gpu.hpp"

#include <array>

#include "src/runtime/cuda/driver.hpp"
#include "tests/runtime/empty_scratch.hpp"
#include "tests/runtime/normalize.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::mock_gpu_test {
namespace {

TEST_CASE_METHOD(MockGpu, "a call runs on its tensors' device, and restores the current one",
                 "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Kernel sgd = runtime.kernel("sgd");
  const runtime::cuda::DeviceScope current(runtime::cuda::Driver::open(mock.path()), 0);
  for (const int device : {1, 0}) {
    sgd({tensor(DType::f32, {4}, device), tensor(DType::f32, {4}, device), 0.1});
    CHECK(mock.record().launches.back().device == device);
    CHECK(mock.record().context_stack == std::vector{0});
  }
  CHECK(runtime.stats().compiles == 1);
  CHECK_THAT(message_of<DeviceError>(
                 [&] { sgd({tensor(DType::f32, {4}, 2), tensor(DType::f32, {4}, 2), 0.1}); }),
             contains("there is no cuda:2; this process sees 2 GPUs"));
}

TEST_CASE_METHOD(MockGpu, "every stage goes to the caller's stream, with no wait and no leak",
                 "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  int stream = 0;
  runtime.parse(normalize_text)({tensor(DType::f32, {5000})}, {.stream = &stream});
  const MockRecord record = mock.record();
  CHECK(record.launches.size() == 3);
  for (const MockLaunch& launch : record.launches) CHECK(launch.stream == &stream);
  CHECK(record.synchronizations == 0);
  CHECK(record.live_allocations == 0);
}

TEST_CASE_METHOD(MockGpu, "each device has one pool of workspace, which a capture can start",
                 "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Kernel normalize = runtime.parse(normalize_text);
  const auto& driver = runtime::cuda::Driver::open(mock.path());
  const runtime::cuda::DeviceScope current(driver, 0);
  REQUIRE(driver.cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL) == CUDA_SUCCESS);
  for (const int device : {1, 0, 1}) normalize({tensor(DType::f32, {5000}, device)});
  const std::vector<MockPool> pools = mock.record().pools;
  REQUIRE(pools.size() == 2);
  CHECK(pools[0].device == 1);
  CHECK(pools[0].allocations == 2);
  CHECK(pools[0].release_threshold == 64 << 20);
  CHECK(pools[1].device == 0);
  CHECK(mock.record().live_allocations == 0);
}

TEST_CASE("a device without memory pools reuses workspace, but not a graph's", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  MockGpu gpu{MockCuda({{"MOCK_CUDA_POOLS", 0}})};
  const Kernel normalize = gpu.runtime.parse(normalize_text);
  const auto allocations_after_a_call = [&] {
    normalize({gpu.tensor(DType::f32, {5000})});
    return gpu.mock.record().live_allocations;
  };
  CHECK(allocations_after_a_call() == 1);
  CHECK(allocations_after_a_call() == 1);

  const auto& driver = runtime::cuda::Driver::open(gpu.mock.path());
  const runtime::cuda::DeviceScope current(driver, 0);
  const auto capture = [&] {
    CUgraph graph = nullptr;
    REQUIRE(driver.cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL) == CUDA_SUCCESS);
    allocations_after_a_call();
    REQUIRE(driver.cuStreamEndCapture(nullptr, &graph) == CUDA_SUCCESS);
    return graph;
  };
  auto* const graph = capture();
  CHECK(allocations_after_a_call() == 2);
  driver.cuGraphDestroy(graph);
  capture();
  CHECK(allocations_after_a_call() == 2);
  CHECK(gpu.mock.record().synchronizations == 0);
}

TEST_CASE("a GPU that Kiln does not know gets the driver's limit on shared memory", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const int kib = GENERATE(227, 80);
  MockGpu gpu{MockCuda({{"MOCK_CUDA_SM", 107}, {"MOCK_CUDA_SHARED_KIB", kib}})};
  const auto heads = [&] { return gpu.tensor(DType::bf16, {1, 2, 256, 128}); };
  gpu.runtime.kernel("attention")({heads(), heads(), heads(), heads()});
  CHECK(gpu.mock.record().launches.at(0).shared_bytes > 48 << 10);
  const Kernel probe = gpu.runtime.parse(R"(kernel k(x: out f32[n]) {
    require false, "{} bytes", target_shared_bytes()
    grid i in n { x[i] = 0 }
  })");
  CHECK_THAT(message_of<ArgumentError>([&] { probe({gpu.tensor(DType::f32, {1})}); }),
             contains(std::to_string(kib << 10) + " bytes"));
}

TEST_CASE_METHOD(MockGpu, "TMA is given a zero to read in place of empty scratch", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  runtime.parse(empty_scratch_text)(
      {tensor(DType::f16, {64, 64}), tensor(DType::f32, {64, 64}), 0});
  const MockRecord record = mock.record();
  // The two factors, and the result.
  REQUIRE(record.tensor_maps.size() == 3);
  const std::vector<std::uint64_t> one_element{1, 1};
  const auto map = std::ranges::find(record.tensor_maps, one_element, &MockTensorMap::extents);
  REQUIRE(map != record.tensor_maps.end());
  CHECK(record.filled == std::vector{map->address});
}

TEST_CASE_METHOD(MockGpu, "a list is one launch for each dtype group, or a few for thousands",
                 "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Kernel adamw = runtime.kernel("adamw");
  const auto launches_for = [&](int members, DType every_other) {
    std::array<std::vector<Tensor>, 4> lists;
    for (std::vector<Tensor>& list : lists) {
      for (int i = 0; i < members; ++i)
        list.push_back(tensor(i % 2 == 0 ? DType::f32 : every_other, {10}));
    }
    const std::size_t before = mock.record().launches.size();
    adamw({lists[0], lists[1], lists[2], lists[3], 1, 0.1});
    const std::vector<MockLaunch> launches = mock.record().launches;
    int blocks = 0;
    for (const MockLaunch& launch : std::span(launches).subspan(before))
      blocks += static_cast<int>(launch.grid[0]);
    CHECK(blocks == members);
    return launches.size() - before;
  };
  CHECK(launches_for(148, DType::f32) == 1);
  CHECK(launches_for(148, DType::bf16) == 2);
  CHECK(launches_for(5000, DType::f32) <= 10);
  CHECK(runtime.stats().launches == mock.record().launches.size());
}

TEST_CASE_METHOD(MockGpu, "a stage too large for one launch is refused", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Kernel k =
      runtime.parse("kernel k(x: out u8[n], count: i64) { each i in count { x[i] = 1 } }");
  CHECK_THAT(message_of<ArgumentError>([&] { k({tensor(DType::u8, {4}), 1L << 50}); }),
             contains("1125899906842624 items are more than one GPU launch can cover"));
  CHECK(mock.record().launches.empty());
}

TEST_CASE_METHOD(MockGpu, "a scalar on the GPU cannot size a stage or scratch", "[mock]") {
  for (const std::string body :
       {"each i in count { x[i] = 1 }", "scratch s: u8[count] s[0] = 1 x[0] = s[0]"}) {
    const Kernel k = runtime.parse("kernel k(x: out u8[n], count: i64) { " + body + " }");
    CHECK_THAT(
        message_of<CompileError>([&] { k({tensor(DType::u8, {4}), tensor(DType::i64, {})}); }),
        contains("error: the host works this size out, but it depends on a scalar on the GPU"));
  }
}

TEST_CASE("the interpreter copies GPU tensors both ways, and says so once", "[mock]") {
  const MockCuda mock;
  std::vector<std::string> lines;
  const Runtime runtime({.interpret = true,
                         .libcuda = mock.path(),
                         .on_message = [&](std::string_view line) { lines.emplace_back(line); }});
  // The mock's device memory is the host's.
  std::vector<float> values{1, 10, 2, 20, 0.5};
  const auto column = [&](int i) {
    return Tensor(&values[i], DType::f32, {2}, Device::cuda()).with_strides({2});
  };
  const Tensor lr(&values[4], DType::f32, {}, Device::cuda());
  for (int step = 0; step < 2; ++step) runtime.kernel("sgd")({column(0), column(1), lr});
  CHECK(values == std::vector<float>{-9, 10, -18, 20, 0.5});
  REQUIRE(lines.size() == 1);
  CHECK_THAT(lines[0], contains("tensors on the GPU are copied to the host and back"));
}

}  // namespace
}  // namespace kiln::test::mock_gpu_test
