// What the driver is asked for each kind of launch. The plans are edited in the cache, so that
// these tests do not depend on which kinds a back end chooses.
#include <cuda.h>

#include <algorithm>
#include <functional>

#include "cache/listing.hpp"
#include "cache/store.hpp"
#include "codegen/plan.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/mock_gpu.hpp"

namespace kiln::test::gpu_launch_test {
namespace {

constexpr std::string_view fill_rows_text = R"(
kernel fill_rows<T: any>(x: out T[m, n]) {
  grid i in m { x[i, column_index(128)] = T(1) }
})";

struct EditedPlan : MockGpu {
  TemporaryFolder edited;

  /// The kernel above, for rows of that dtype, in a runtime whose cache has the edited plan.
  Kernel kernel_with(DType dtype, const std::function<void(codegen::Plan&)>& edit) {
    runtime.parse(fill_rows_text).prepare({rows(1, dtype)});
    cache::for_each_entry(cache.path(), [&](const cache::Listed& listed) {
      cache::Entry entry = listed.entry.value();
      codegen::Plan plan = codegen::deserialize(entry.plan);
      edit(plan);
      entry.plan = serialize(plan);
      cache::Store({edited.path()})
          .get(entry.key, [](const cache::Entry&) { return true; }, [&] { return entry; });
    });
    return Runtime({.cache_dir = edited.path(), .compile = false, .libcuda = mock.path()})
        .parse(fill_rows_text);
  }

  Kernel kernel_with(int cluster_size, bool is_persistent) {
    return kernel_with(DType::f32, [&](codegen::Plan& plan) {
      plan.launches.at(0).cluster_size = cluster_size;
      plan.launches.at(0).is_persistent = is_persistent;
    });
  }

  Tensor rows(std::int64_t count, DType dtype = DType::f32, int device = 0) {
    return tensor(dtype, {count, 128}, device);
  }

  unsigned blocks_for(const Kernel& kernel, std::int64_t count, int device = 0) {
    kernel({rows(count, DType::f32, device)});
    return mock.record().launches.back().grid[0];
  }
};

TEST_CASE_METHOD(EditedPlan, "a launch with clusters has a whole number of them", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const bool starts_early = GENERATE(false, true);
  const Kernel kernel = kernel_with(DType::f32, [&](codegen::Plan& plan) {
    plan.launches.at(0).cluster_size = 4;
    plan.launches.at(0).is_persistent = false;
    plan.launches.at(0).starts_early = starts_early;
  });
  CHECK(blocks_for(kernel, 1) == 4);
  CHECK(blocks_for(kernel, 1000) == 1000);
  CHECK(blocks_for(kernel, 1001) == 1004);
  CHECK(mock.record().launches.back().cluster_size == 4);
  CHECK(mock.record().launches.back().starts_early == starts_early);
  CHECK(mock.record().occupancy_queries == 0);
}

TEST_CASE_METHOD(EditedPlan, "a launch whose items are spread has a cluster for each", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Kernel kernel = kernel_with(DType::f32, [&](codegen::Plan& plan) {
    plan.launches.at(0).cluster_size = plan.launches.at(0).blocks_of_item = 4;
    plan.launches.at(0).is_persistent = false;
  });
  CHECK(blocks_for(kernel, 1001) == 4004);
  CHECK(mock.record().launches.back().cluster_size == 4);
}

TEST_CASE_METHOD(EditedPlan, "a persistent launch has the clusters that fit, asked once a device",
                 "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Kernel kernel = kernel_with(2, true);
  CHECK(blocks_for(kernel, 7) == 8);
  CHECK(blocks_for(kernel, 1001) == 2 * 60);
  CHECK(mock.record().occupancy_queries == 1);
  CHECK(blocks_for(kernel, 1001, 1) == 2 * 60);
  CHECK(mock.record().occupancy_queries == 2);
}

TEST_CASE("a GPU that holds no such cluster says so", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  EditedPlan gpu{{MockCuda({{"MOCK_CUDA_CLUSTERS", 0}})}};
  const Kernel kernel = gpu.kernel_with(2, true);
  CHECK_THAT(message_of<Error>([&] { gpu.blocks_for(kernel, 7); }),
             contains("cuda:0 has no room for a cluster of 2 blocks of fill_rows"));
}

TEST_CASE_METHOD(EditedPlan, "a persistent launch fills each multiprocessor", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  unsigned occupancy = 0;
  const Kernel kernel = kernel_with(DType::f32, [&](codegen::Plan& plan) {
    codegen::Launch& launch = plan.launches.at(0);
    launch.cluster_size = 1;
    launch.is_persistent = true;
    // So small a grid is bound by the threads or the blocks that an sm_90 holds.
    occupancy = std::min(2048 / launch.threads, 32);
  });
  CHECK(blocks_for(kernel, 7) == 7);
  CHECK(blocks_for(kernel, 100'000) == 132 * occupancy);
  CHECK(mock.record().launches.back().cluster_size == 1);
  CHECK(mock.record().occupancy_queries == 0);
}

TEST_CASE_METHOD(EditedPlan, "a TMA descriptor has its elements' size, and f32 keeps its type",
                 "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const auto [dtype, type] = GENERATE(std::pair(DType::i8, CU_TENSOR_MAP_DATA_TYPE_UINT8),
                                      std::pair(DType::bf16, CU_TENSOR_MAP_DATA_TYPE_UINT16),
                                      std::pair(DType::i32, CU_TENSOR_MAP_DATA_TYPE_UINT32),
                                      std::pair(DType::f32, CU_TENSOR_MAP_DATA_TYPE_FLOAT32),
                                      std::pair(DType::f64, CU_TENSOR_MAP_DATA_TYPE_UINT64));
  const Tensor x = rows(5, dtype);
  const Kernel kernel = kernel_with(dtype, [&](codegen::Plan& plan) {
    using Kind = ir::Input::Kind;
    const auto word = [&](Kind kind, int axis) {
      plan.inputs.push_back({ir::no_value, kind, 0, axis});
      return static_cast<codegen::Word>(plan.record_size() - 1);
    };
    plan.launches.at(0).maps = {{word(Kind::argument, 0),
                                 x.dtype(),
                                 {word(Kind::extent, 1), word(Kind::extent, 0)},
                                 {word(Kind::stride, 1), word(Kind::stride, 0)},
                                 {static_cast<std::uint32_t>(128 / size_of(x.dtype())), 1}}};
  });
  kernel({x});
  const MockTensorMap map = mock.record().tensor_maps.at(0);
  CHECK(map.type == type);
  CHECK(map.extents == std::vector<std::uint64_t>{128, 5});
  CHECK(map.strides == std::vector<std::uint64_t>{128 * size_of(dtype)});
}

}  // namespace
}  // namespace kiln::test::gpu_launch_test
