#include "src/runtime/cuda/launch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <span>
#include <utility>

#include "codegen/cuda/emit.hpp"
#include "src/runtime/cuda/relaxed_capture.hpp"
#include "src/runtime/cuda/workspace.hpp"

namespace kiln::runtime::cuda {
namespace {

constexpr std::int64_t most_blocks = std::numeric_limits<std::int32_t>::max();
constexpr int first_to_capture_early_starts = 12030;

std::uint64_t* gather(const std::vector<codegen::Word>& words, const std::uint64_t* record,
                      std::uint64_t* to) {
  for (const codegen::Word word : words) *to++ = record[word];
  return to;
}

/// A copy needs only the size of an element. Adding to a tensor needs its type.
CUtensorMapDataType element_type(DType dtype) {
  static constexpr std::array by_size{CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                      CU_TENSOR_MAP_DATA_TYPE_UINT32,
                                      CU_TENSOR_MAP_DATA_TYPE_UINT64};
  return dtype == DType::f32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                             : by_size[std::countr_zero(size_of(dtype))];
}

// Inlined, its aligned locals would make every launch realign the stack.
[[gnu::noinline]] std::uint64_t* encode(const Driver& driver, CUstream stream,
                                        const codegen::TensorMapPlan& plan,
                                        const std::uint64_t* record, std::uint64_t* to) {
  constexpr std::size_t most_axes = 5;
  constexpr std::array<cuuint32_t, most_axes> every_element{1, 1, 1, 1, 1};
  std::array<cuuint64_t, most_axes> extents{};
  std::array<cuuint64_t, most_axes> strides{};
  const std::size_t element_size = size_of(plan.dtype);
  const CUtensorMapDataType type = element_type(plan.dtype);
  cuuint64_t dense = 1;
  for (std::size_t axis = 0; axis < plan.box.size(); ++axis) {
    extents[axis] = record[plan.extents[axis]];
    const cuuint64_t stride = plan.strides.empty() ? dense : record[plan.strides[axis]];
    strides[axis] = extents[axis] == 1 ? 16 : element_size * stride;
    dense *= extents[axis];
  }
  // The driver cannot describe empty scratch. One element that is 0 reads the same.
  if (dense == 0) {
    extents.fill(1);
    strides.fill(16);
    if (plan.is_read)
      driver.check(driver.cuMemsetD32Async(record[plan.address], 0, 4, stream), "clearing scratch");
  }
  CUtensorMap map;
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
  return launch.is_parallel() ? chunks_of(launch, record) * launch.blocks_of_item : 1;
}

CUlaunchAttribute cluster_attribute(const codegen::Launch& launch) {
  CUlaunchAttribute attribute{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION};
  attribute.value.clusterDim = {static_cast<unsigned>(launch.cluster_size), 1, 1};
  return attribute;
}

CUlaunchConfig config_of(const codegen::Launch& launch, std::int64_t blocks, CUstream stream,
                         std::span<CUlaunchAttribute> attributes) {
  const auto grid = static_cast<unsigned>(blocks);
  const auto threads = static_cast<unsigned>(launch.threads);
  const auto bytes = static_cast<unsigned>(launch.local_bytes);
  const auto count = static_cast<unsigned>(attributes.size());
  return {grid, 1, 1, threads, 1, 1, bytes, stream, attributes.data(), count};
}

/// Lays parameters out as codegen/cuda/emit.hpp describes.
class Launcher {
 public:
  Launcher(const Driver& driver, CUstream stream, std::uint64_t* parameters)
      : driver_(driver), stream_(stream), parameters_(parameters) {}

  void set_checking(const codegen::Checking& checking) { checking_ = checking; }

  void single(const Step& step) {
    const std::uint64_t* record = step.records[0];
    const codegen::Launch& launch = step.launch;
    std::int64_t blocks = blocks_of(launch, record);
    if (blocks == 0) return;
    if (launch.is_persistent) blocks = std::min(blocks, step.function.resident_blocks);
    std::uint64_t* words = parameters_;
    for (const codegen::TensorMapPlan& map : launch.maps)
      words = encode(driver_, stream_, map, record, words);
    gather(launch.member, record, gather(launch.shared, record, put_checking(launch, words)));
    send(step, blocks);
  }

  [[gnu::noinline]] void list(const Step& step) {
    constexpr std::size_t map_words = codegen::cuda::tensor_map_bytes / 8;
    const codegen::Launch& launch = step.launch;
    const auto capacity = static_cast<std::size_t>(launch.capacity);
    std::uint64_t* const after_maps = parameters_ + launch.maps.size() * capacity * map_words;
    std::uint64_t* counts =
        gather(launch.shared, step.records[0], put_checking(launch, after_maps));
    auto* first_blocks = reinterpret_cast<char*>(counts + 1);
    std::uint64_t* members = counts + 1 + capacity / 2;
    std::uint64_t count = 0;
    std::int64_t blocks = 0;
    const auto flush = [&] {
      *counts = count | (launch.is_persistent ? static_cast<std::uint64_t>(blocks) << 32 : 0);
      if (launch.is_persistent) blocks = std::min(blocks, step.function.resident_blocks);
      send(step, launch.is_parallel() ? blocks : 1);
      count = blocks = 0;
    };
    for (const std::uint64_t* record : step.records) {
      const std::int64_t more = blocks_of(launch, record);
      if (more == 0) continue;
      if (count == capacity || blocks + more > most_blocks) flush();
      const auto first = static_cast<std::uint32_t>(std::exchange(blocks, blocks + more));
      std::memcpy(first_blocks + count * sizeof first, &first, sizeof first);
      for (std::size_t i = 0; i < launch.maps.size(); ++i) {
        encode(driver_, stream_, launch.maps[i], record,
               parameters_ + (i * capacity + count) * map_words);
      }
      gather(launch.member, record, members + count++ * launch.member.size());
    }
    flush();
  }

  [[nodiscard]] std::uint64_t launches() const { return launches_; }

 private:
  std::uint64_t* put_checking(const codegen::Launch& launch, std::uint64_t* to) {
    if (!launch.takes_checking) return to;
    checking_.launch = &launch;
    std::memcpy(to, &checking_, sizeof checking_);
    return to + sizeof checking_ / sizeof *to;
  }

  void send(const Step& step, std::int64_t blocks) {
    if (blocks == 0) return;
    const codegen::Launch& launch = step.launch;
    void* parameters = parameters_;
    const CUresult result =
        starts_early(launch) || launch.cluster_size > 1
            ? send_with_attributes(step, blocks)
            : driver_.cuLaunchKernel(
                  static_cast<CUfunction>(step.function.handle), static_cast<unsigned>(blocks), 1,
                  1, static_cast<unsigned>(launch.threads), 1, 1,
                  static_cast<unsigned>(launch.local_bytes), stream_, &parameters, nullptr);
    if (result != CUDA_SUCCESS) fail(result, step);
    ++launches_;
  }

  [[nodiscard]] bool starts_early(const codegen::Launch& launch) const {
    return launch.starts_early && driver_.version() >= first_to_capture_early_starts;
  }

  [[nodiscard]] CUresult send_with_attributes(const Step& step, std::int64_t blocks) const {
    const codegen::Launch& launch = step.launch;
    std::array<CUlaunchAttribute, 2> attributes;
    unsigned count = 0;
    if (starts_early(launch)) {
      attributes[count] = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
      attributes[count++].value.programmaticStreamSerializationAllowed = 1;
    }
    if (launch.cluster_size > 1) {
      attributes[count++] = cluster_attribute(launch);
      blocks = (blocks + launch.cluster_size - 1) / launch.cluster_size * launch.cluster_size;
    }
    const CUlaunchConfig config = config_of(launch, blocks, stream_, {attributes.data(), count});
    void* parameters = parameters_;
    return driver_.cuLaunchKernelEx(&config, static_cast<CUfunction>(step.function.handle),
                                    &parameters, nullptr);
  }

  [[gnu::cold, gnu::noinline]] void fail(CUresult result, const Step& step) const {
    driver_.check(result, "launching " + step.launch.function);
  }

  const Driver& driver_;
  CUstream stream_;
  std::uint64_t* parameters_;
  codegen::Checking checking_;
  std::uint64_t launches_ = 0;
};

void clear_counters(const Driver& driver, const Job& job, CUstream stream) {
  bool are_used = false;
  job.for_each_step([&](const Step& step) {
    const auto has_work = [&](const std::uint64_t* record) {
      return blocks_of(step.launch, record) > 0;
    };
    are_used |= step.launch.has_counter && std::ranges::any_of(step.records, has_work);
  });
  if (!are_used) return;
  driver.check(driver.cuMemsetD32Async(job.counters().address, 0, job.counters().count, stream),
               "clearing counters");
}

[[noreturn]] void refuse_size(const codegen::Launch& launch, const std::uint64_t* record) {
  throw ArgumentError(fmt::format("{}: {} items are more than one GPU launch can cover",
                                  launch.function, record[launch.count]));
}

}  // namespace

std::uint64_t launch(const Driver& driver, Job& job, const CallOptions& options,
                     Failures& failures) {
  // A call that is refused has written nothing, so this cannot wait for each step's turn.
  job.for_each_step([](const Step& step) {
    for (const std::uint64_t* record : step.records) {
      if (blocks_of(step.launch, record) > most_blocks) refuse_size(step.launch, record);
    }
  });
  const int device = job.call.device.index;
  const DeviceScope scope(driver, device);
  auto* const stream = static_cast<CUstream>(options.stream);
  Workspace own(driver, stream);
  if (const std::size_t size = job.workspace_size(); size > 0) {
    const auto source = driver.device(device).has_memory_pools ? Workspace::Source::pool
                                                               : Workspace::Source::kept_blocks;
    job.place_workspace(options.workspace != nullptr ? options.workspace
                                                     : own.allocate(size, device, source));
  }
  signature::grow_to(job.buffer, codegen::cuda::max_parameter_bytes / 8);
  if (job.variants.empty()) return 0;
  Launcher launcher(driver, stream, job.buffer.data());
  // First, since a kernel can start early only right behind another.
  if (job.workspace_size() > 0) {
    clear_counters(driver, job, stream);
    if (job.verdict() != 0)
      launcher.set_checking(failures.begin_call(driver, stream, job.verdict()));
  }
  job.for_each_step(
      [&](const Step& step) { job.call.is_list ? launcher.list(step) : launcher.single(step); });
  return launcher.launches();
}

int resident_clusters(const Driver& driver, int device, CUfunction function,
                      const codegen::Launch& launch) {
  const DeviceScope scope(driver, device);
  const RelaxedCapture relaxed(driver);
  const std::string doing = "counting the clusters of " + launch.function;
  // Older drivers take a handle that belongs to no context only for a launch.
  CUfunction loaded = nullptr;
  driver.check(driver.cuKernelGetFunction(&loaded, reinterpret_cast<CUkernel>(function)), doing);
  CUlaunchAttribute cluster = cluster_attribute(launch);
  const CUlaunchConfig config = config_of(launch, launch.cluster_size, nullptr, {&cluster, 1});
  int clusters = 0;
  driver.check(driver.cuOccupancyMaxActiveClusters(&clusters, loaded, &config), doing);
  if (clusters > 0) return clusters;
  throw DeviceError(fmt::format("cuda:{} has no room for a cluster of {} blocks of {}", device,
                                launch.cluster_size, launch.function));
}

}  // namespace kiln::runtime::cuda
