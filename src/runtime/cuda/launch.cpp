#include "src/runtime/cuda/launch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <utility>

#include "codegen/cuda/emit.hpp"

namespace kiln::runtime::cuda {
namespace {

constexpr std::int64_t most_blocks = std::numeric_limits<std::int32_t>::max();
constexpr int first_to_capture_early_starts = 12030;

/// Memory that is freed in stream order, which a graph can capture too.
class StreamMemory {
 public:
  StreamMemory(const Driver& driver, CUstream stream) : driver_(driver), stream_(stream) {}
  StreamMemory(const StreamMemory&) = delete;
  StreamMemory& operator=(const StreamMemory&) = delete;
  ~StreamMemory() {
    if (address_ != 0) driver_.cuMemFreeAsync(address_, stream_);
  }

  [[gnu::noinline]] void* allocate(std::size_t bytes, int device) {
    driver_.check(driver_.cuMemAllocFromPoolAsync(&address_, bytes, driver_.pool(device), stream_),
                  "allocating the workspace");
    return reinterpret_cast<void*>(address_);
  }

 private:
  const Driver& driver_;
  CUstream stream_;
  CUdeviceptr address_ = 0;
};

std::uint64_t* gather(const std::vector<codegen::Word>& words, const std::uint64_t* record,
                      std::uint64_t* to) {
  for (const codegen::Word word : words) *to++ = record[word];
  return to;
}

// Inlined, its aligned locals would make every launch realign the stack.
[[gnu::noinline]] std::uint64_t* encode(const Driver& driver, const codegen::TensorMapPlan& plan,
                                        const std::uint64_t* record, std::uint64_t* to) {
  constexpr std::size_t most_axes = 5;
  constexpr std::array<cuuint32_t, most_axes> every_element{1, 1, 1, 1, 1};
  std::array<cuuint64_t, most_axes> extents{};
  std::array<cuuint64_t, most_axes> strides{};
  cuuint64_t dense = 1;
  for (std::size_t axis = 0; axis < plan.box.size(); ++axis) {
    extents[axis] = record[plan.extents[axis]];
    const cuuint64_t stride = plan.strides.empty() ? dense : record[plan.strides[axis]];
    strides[axis] = extents[axis] == 1 ? 16 : size_of(plan.dtype) * stride;
    dense *= extents[axis];
  }
  const CUtensorMapDataType type =
      plan.dtype == DType::f32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  // The driver cannot describe empty scratch, and no box lies in it.
  if (dense == 0) return to + sizeof map / sizeof *to;
  void* address = reinterpret_cast<void*>(record[plan.address]);
  driver.check(
      driver.cuTensorMapEncodeTiled(
          &map, type, plan.box.size(), address, extents.data(), &strides[1], plan.box.data(),
          every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describing a tensor to the GPU");
  std::memcpy(to, &map, sizeof map);
  return to + sizeof map / sizeof *to;
}

std::int64_t blocks_of(const codegen::Launch& launch, const std::uint64_t* record) {
  return launch.is_parallel() ? chunks_of(launch, record) : 1;
}

/// Lays parameters out as codegen/cuda/emit.hpp describes.
class Launcher {
 public:
  Launcher(const Driver& driver, CUstream stream, int processors, std::uint64_t* parameters)
      : driver_(driver), stream_(stream), processors_(processors), parameters_(parameters) {}

  void clear_counter(const Step& step) const {
    const std::uint64_t* record = step.records[0];
    if (!step.launch.has_counter || blocks_of(step.launch, record) == 0) return;
    driver_.check(driver_.cuMemsetD32Async(record[step.launch.member.back()], 0, 1, stream_),
                  "clearing a counter");
  }

  void single(const Step& step) {
    const std::uint64_t* record = step.records[0];
    const codegen::Launch& launch = step.launch;
    std::int64_t blocks = blocks_of(launch, record);
    if (blocks == 0) return;
    if (launch.is_persistent) blocks = std::min<std::int64_t>(blocks, processors_);
    std::uint64_t* words = parameters_;
    for (const codegen::TensorMapPlan& map : launch.maps)
      words = encode(driver_, map, record, words);
    gather(launch.member, record, gather(launch.shared, record, words));
    send(step, blocks);
  }

  [[gnu::noinline]] void list(const Step& step) {
    const codegen::Launch& launch = step.launch;
    std::uint64_t* count = gather(launch.shared, step.records[0], parameters_);
    auto* first_blocks = reinterpret_cast<char*>(count + 1);
    std::uint64_t* members = count + 1 + launch.capacity / 2;
    std::int64_t blocks = 0;
    const auto flush = [&] {
      send(step, launch.is_parallel() ? blocks : 1);
      *count = blocks = 0;
    };
    *count = 0;
    for (const std::uint64_t* record : step.records) {
      const std::int64_t more = blocks_of(launch, record);
      if (more == 0) continue;
      if (std::cmp_equal(*count, launch.capacity) || blocks + more > most_blocks) flush();
      const auto first = static_cast<std::uint32_t>(std::exchange(blocks, blocks + more));
      std::memcpy(first_blocks + *count * sizeof first, &first, sizeof first);
      gather(launch.member, record, members + (*count)++ * launch.member.size());
    }
    flush();
  }

  [[nodiscard]] std::uint64_t launches() const { return launches_; }

 private:
  void send(const Step& step, std::int64_t blocks) {
    if (blocks == 0) return;
    void* parameters = parameters_;
    auto* const function = static_cast<CUfunction>(step.function);
    const auto grid = static_cast<unsigned>(blocks);
    const auto threads = static_cast<unsigned>(step.launch.threads);
    const auto bytes = static_cast<unsigned>(step.launch.local_bytes);
    CUresult result = CUDA_SUCCESS;
    if (step.launch.starts_early && driver_.version() >= first_to_capture_early_starts) {
      CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
      early.value.programmaticStreamSerializationAllowed = 1;
      const CUlaunchConfig config{grid, 1, 1, threads, 1, 1, bytes, stream_, &early, 1};
      result = driver_.cuLaunchKernelEx(&config, function, &parameters, nullptr);
    } else {
      result = driver_.cuLaunchKernel(function, grid, 1, 1, threads, 1, 1, bytes, stream_,
                                      &parameters, nullptr);
    }
    if (result != CUDA_SUCCESS) fail(result, step);
    ++launches_;
  }

  [[gnu::cold, gnu::noinline]] void fail(CUresult result, const Step& step) const {
    driver_.check(result, "launching " + step.launch.function);
  }

  const Driver& driver_;
  CUstream stream_;
  int processors_;
  std::uint64_t* parameters_;
  std::uint64_t launches_ = 0;
};

[[noreturn]] void refuse_size(const codegen::Launch& launch, const std::uint64_t* record) {
  throw ArgumentError(fmt::format("{}: {} items are more than one GPU launch can cover",
                                  launch.function, record[launch.count]));
}

}  // namespace

std::uint64_t launch(const Driver& driver, Job& job, const CallOptions& options) {
  // A call that is refused has written nothing, so this cannot wait for each step's turn.
  job.for_each_step([](const Step& step) {
    for (const std::uint64_t* record : step.records) {
      if (blocks_of(step.launch, record) > most_blocks) refuse_size(step.launch, record);
    }
  });
  const int device = job.call.device.index;
  const DeviceScope scope(driver, device);
  auto* const stream = static_cast<CUstream>(options.stream);
  StreamMemory own(driver, stream);
  if (const std::size_t size = job.workspace_size(); size > 0) {
    job.place_workspace(options.workspace != nullptr ? options.workspace
                                                     : own.allocate(size, device));
  }
  signature::grow_to(job.buffer, codegen::cuda::max_parameter_bytes / 8);
  if (job.variants.empty()) return 0;
  Launcher launcher(driver, stream, job.variants[0]->processors, job.buffer.data());
  // First, since a kernel can start early only right behind another.
  if (job.workspace_size() > 0)
    job.for_each_step([&](const Step& step) { launcher.clear_counter(step); });
  job.for_each_step(
      [&](const Step& step) { job.call.is_list ? launcher.list(step) : launcher.single(step); });
  return launcher.launches();
}

}  // namespace kiln::runtime::cuda
