// Defines the functions that cuda.h declares, so each has the real symbol name and signature.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <elf.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <utility>

#include "tests/support/mock_cuda/record.hpp"

struct CUctx_st {
  int device;
};

struct CUmemPoolHandle_st : kiln::test::MockPool {};

struct CUlib_st {
  std::string cubin;
};

struct CUkern_st {
  std::string name;
  std::map<int, unsigned> allowed_shared_bytes;
};

namespace {

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::atoi(value) : otherwise;
}

const auto init_result = static_cast<CUresult>(setting("MOCK_CUDA_INIT", 0));
const int version = setting("MOCK_CUDA_VERSION", 13000);
const int device_count = setting("MOCK_CUDA_DEVICES", 2);
const int sm = setting("MOCK_CUDA_SM", 90);
const int max_shared_bytes = setting("MOCK_CUDA_SHARED_KIB", 227) << 10;
const int has_pools = setting("MOCK_CUDA_POOLS", 1);
const int active_clusters = setting("MOCK_CUDA_CLUSTERS", 60);

constexpr std::size_t memory_size = std::size_t{16} << 30;
constexpr unsigned default_shared_bytes = 48 << 10;

struct Allocation {
  std::size_t size;
  int device;
};

std::mutex mutex;
kiln::test::MockRecord record;
std::map<int, CUctx_st> primary_contexts;
std::list<CUmemPoolHandle_st> pools;
std::list<CUlib_st> libraries;
std::list<CUkern_st> kernels;
std::map<CUdeviceptr, Allocation> allocations;
std::set<void*> registered;
std::vector<std::pair<CUhostFn, void*>> owned_by_graph;
std::atomic<pid_t> started_in = 0;
std::atomic<bool> capturing = false, is_busy = false;
std::atomic<std::uintptr_t> next_handle = 0x1000;
thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

template <typename Value>
CUresult give(Value* out, std::type_identity_t<Value> value) {
  *out = value;
  return CUDA_SUCCESS;
}

template <typename Handle>
CUresult give_handle(Handle* out) {
  return give(out, std::bit_cast<Handle>(next_handle += 16));
}

template <typename Action>
CUresult in_context(const Action& action) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  const std::scoped_lock lock(mutex);
  action();
  return CUDA_SUCCESS;
}

CUresult synchronize() {
  return in_context([] { ++record.synchronizations; });
}

bool capture_forbids_allocating() {
  return capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
}

CUdeviceptr allocate(std::size_t size, int device) {
  const auto address = std::bit_cast<CUdeviceptr>(std::aligned_alloc(256, size / 256 * 256 + 256));
  allocations[address] = {size, device};
  return address;
}

void* host(CUdeviceptr address) { return std::bit_cast<void*>(address); }

CUlaunchAttributeValue attribute_of(const CUlaunchConfig& config, CUlaunchAttributeID id) {
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == id) return attribute.value;
  }
  return {};
}

/// 0 if the driver would refuse it.
unsigned cluster_size_of(const CUlaunchConfig& config) {
  const auto [x, y, z] = attribute_of(config, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim;
  if (x + y + z == 0) return 1;
  return sm >= 90 && x >= 1 && x <= 8 && y == 1 && z == 1 && config.gridDimX % x == 0 ? x : 0;
}

}  // namespace

void kiln::test::mock_cuda_record(MockRecord* out) {
  const std::scoped_lock lock(mutex);
  *out = record;
  out->pools.assign(pools.begin(), pools.end());
  out->modules = static_cast<int>(libraries.size());
  out->live_allocations = static_cast<int>(allocations.size());
  for (CUcontext context : contexts) out->context_stack.push_back(context->device);
}

CUresult cuInit(unsigned) {
  pid_t first = 0;
  started_in.compare_exchange_strong(first, getpid());
  return started_in == getpid() ? init_result : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int* out) {
  return init_result == CUDA_ERROR_STUB_LIBRARY ? init_result : give(out, version);
}

CUresult cuGetErrorName(CUresult error, const char** out) {
  switch (error) {
    case CUDA_ERROR_INVALID_VALUE: return give(out, "CUDA_ERROR_INVALID_VALUE");
    case CUDA_ERROR_OUT_OF_MEMORY: return give(out, "CUDA_ERROR_OUT_OF_MEMORY");
    case CUDA_ERROR_INVALID_IMAGE: return give(out, "CUDA_ERROR_INVALID_IMAGE");
    case CUDA_ERROR_NOT_FOUND: return give(out, "CUDA_ERROR_NOT_FOUND");
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuGetErrorString(CUresult, const char** out) { return give(out, "from the mock driver"); }

CUresult cuDeviceGetCount(int* out) { return give(out, device_count); }
CUresult cuDeviceGet(CUdevice* out, int index) { return give(out, index); }

CUresult cuDeviceGetName(char* out, int size, CUdevice device) {
  std::snprintf(out, static_cast<std::size_t>(size), "Mock GPU %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* out, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(out, sm / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(out, sm % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(out, 132);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(out, max_shared_bytes);
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return give(out, has_pools);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
  const std::scoped_lock lock(mutex);
  return give(out, &primary_contexts.emplace(device, CUctx_st{device}).first->second);
}

CUresult cuCtxGetCurrent(CUcontext* out) {
  return give(out, contexts.empty() ? nullptr : contexts.back());
}

CUresult cuCtxGetDevice(CUdevice* out) {
  return in_context([&] { *out = contexts.back()->device; });
}

CUresult cuCtxGetId(CUcontext, unsigned long long* out) {
  return in_context([&] { *out = contexts.back()->device; });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context);
  return in_context([] { ++record.pushes; });
}

CUresult cuCtxPopCurrent(CUcontext* out) {
  return in_context([&] {
    *out = contexts.back();
    contexts.pop_back();
  });
}

CUresult cuLibraryLoadData(CUlibrary* out, const void* code, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  if (capture_forbids_allocating()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  const auto* bytes = static_cast<const char*>(code);
  if (std::strncmp(bytes, ELFMAG, SELFMAG) != 0) return CUDA_ERROR_INVALID_IMAGE;
  // A cubin's names stand before its section headers.
  const std::size_t size = static_cast<const Elf64_Ehdr*>(code)->e_shoff;
  const std::scoped_lock lock(mutex);
  return give(out, &libraries.emplace_back(CUlib_st{{bytes, size}}));
}

CUresult cuLibraryGetKernel(CUkernel* out, CUlibrary library, const char* name) {
  if (library->cubin.find(".text." + std::string(name) + '\0') == std::string::npos) {
    return CUDA_ERROR_NOT_FOUND;
  }
  const std::scoped_lock lock(mutex);
  return give(out, &kernels.emplace_back(CUkern_st{name}));
}

CUresult cuKernelGetFunction(CUfunction* out, CUkernel kernel) {
  if (capture_forbids_allocating()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return in_context([&] { *out = reinterpret_cast<CUfunction>(kernel); });
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > max_shared_bytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const std::scoped_lock lock(mutex);
  return give(&kernel->allowed_shared_bytes[device], static_cast<unsigned>(value));
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void**) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  const std::scoped_lock lock(mutex);
  auto& kernel = *reinterpret_cast<CUkernel>(function);
  const int device = contexts.back()->device;
  const unsigned threads = block_x * block_y * block_z;
  if (std::min({grid_x, grid_y, grid_z, threads}) == 0 || threads > 1024 ||
      shared_bytes > std::max(default_shared_bytes, kernel.allowed_shared_bytes[device])) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  record.launches.push_back({.function = kernel.name,
                             .grid = {grid_x, grid_y, grid_z},
                             .block = {block_x, block_y, block_z},
                             .shared_bytes = shared_bytes,
                             .device = device,
                             .stream = stream});
  if (kernel.name.find("_checks") != std::string::npos)
    std::memcpy(record.launches.back().checking.data(), parameters[0], 32);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  if (cluster_size_of(*config) == 0) return CUDA_ERROR_INVALID_VALUE;
  const CUresult result =
      cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                     config->blockDimX, config->blockDimY, config->blockDimZ,
                     config->sharedMemBytes, config->hStream, parameters, extra);
  if (result != CUDA_SUCCESS) return result;
  return in_context([&] {
    record.launches.back().cluster_size = cluster_size_of(*config);
    record.launches.back().starts_early =
        attribute_of(*config, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            .programmaticStreamSerializationAllowed != 0;
  });
}

CUresult cuOccupancyMaxActiveClusters(int* out, CUfunction, const CUlaunchConfig* config) {
  if (cluster_size_of(*config) <= 1) return CUDA_ERROR_INVALID_VALUE;
  return in_context([&] {
    *out = active_clusters;
    ++record.occupancy_queries;
  });
}

CUresult cuMemPoolCreate(CUmemoryPool* out, const CUmemPoolProps* properties) {
  if (has_pools == 0) return CUDA_ERROR_NOT_SUPPORTED;
  if (capture_forbids_allocating()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  const CUmemLocation& location = properties->location;
  if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
      location.type != CU_MEM_LOCATION_TYPE_DEVICE || location.id >= device_count) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const std::scoped_lock lock(mutex);
  return give(out, &pools.emplace_back(CUmemPoolHandle_st{{.device = location.id}}));
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  const std::scoped_lock lock(mutex);
  pools.remove_if([&](const CUmemPoolHandle_st& other) { return &other == pool; });
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  if (capture_forbids_allocating()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return CUDA_ERROR_INVALID_VALUE;
  const std::scoped_lock lock(mutex);
  return give(&pool->release_threshold, *static_cast<cuuint64_t*>(value));
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* out, std::size_t size, CUmemoryPool pool, CUstream) {
  if (capture_forbids_allocating()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (size > memory_size) return CUDA_ERROR_OUT_OF_MEMORY;
  return in_context([&] {
    *out = allocate(size, pool->device);
    ++pool->allocations;
  });
}

CUresult cuMemAlloc(CUdeviceptr* out, std::size_t size) {
  if (capture_forbids_allocating()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  if (size > memory_size) return CUDA_ERROR_OUT_OF_MEMORY;
  return in_context([&] { *out = allocate(size, contexts.back()->device); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return in_context([&] {
    allocations.erase(address);
    std::free(host(address));
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream) {
  return capture_forbids_allocating() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : cuMemFree(address);
}

CUresult cuMemHostRegister(void* address, std::size_t, unsigned) {
  if (capture_forbids_allocating()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return in_context([&] { registered.insert(address); });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* out, void* address, unsigned) {
  const std::scoped_lock lock(mutex);
  if (!registered.contains(address)) return CUDA_ERROR_INVALID_VALUE;
  return give(out, std::bit_cast<CUdeviceptr>(address));
}

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return in_context([&] { *free = *total = memory_size; });
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  const std::scoped_lock lock(mutex);
  for (const auto& [start, allocation] : allocations) {
    if (address - start >= allocation.size) continue;
    auto* number = static_cast<int*>(out);
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return give(number, allocation.device);
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) return give(number, CU_MEMORYTYPE_DEVICE);
  }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t size, CUstream) {
  return in_context([&] { std::memcpy(host(to), from, size); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t size, CUstream) {
  return in_context([&] { std::memcpy(to, host(from), size); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream) {
  return in_context([&] { std::memcpy(host(to), host(from), size); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t count, CUstream) {
  return in_context([&] { std::memset(host(to), value, count); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, std::size_t count, CUstream) {
  return in_context([&] {
    std::fill_n(static_cast<unsigned*>(host(to)), count, value);
    record.filled.push_back(to);
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return give(mode, std::exchange(capture_mode, *mode));
}

CUresult cuStreamBeginCapture(CUstream, CUstreamCaptureMode) {
  return in_context([] { capturing = true; });
}

CUresult cuStreamEndCapture(CUstream, CUgraph* out) {
  return capturing.exchange(false) ? give_handle(out) : CUDA_ERROR_ILLEGAL_STATE;
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* out) {
  return give(out, capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

#undef cuStreamGetCaptureInfo_v2
extern "C" [[gnu::visibility("default")]] CUresult cuStreamGetCaptureInfo_v2(
    CUstream stream, CUstreamCaptureStatus* status, cuuint64_t*, CUgraph* graph,
    const CUgraphNode**, std::size_t*) {
  give_handle(graph);
  return cuStreamIsCapturing(stream, status);
}

// All user objects belong to one graph.
CUresult cuUserObjectCreate(CUuserObject* out, void* held, CUhostFn destroy, unsigned, unsigned) {
  const std::scoped_lock lock(mutex);
  owned_by_graph.emplace_back(destroy, held);
  return give_handle(out);
}

CUresult cuGraphRetainUserObject(CUgraph, CUuserObject, unsigned, unsigned) { return CUDA_SUCCESS; }

CUresult cuGraphDestroy(CUgraph) {
  const std::scoped_lock lock(mutex);
  for (const auto& [destroy, held] : std::exchange(owned_by_graph, {})) destroy(held);
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() { return synchronize(); }
CUresult cuStreamSynchronize(CUstream) { return synchronize(); }
CUresult cuEventSynchronize(CUevent) {
  is_busy.wait(true);
  return synchronize();
}

/// While the GPU is busy, no event is reached.
extern "C" [[gnu::visibility("default")]] void mock_cuda_set_busy(int busy) {
  is_busy = busy != 0;
  is_busy.notify_all();
}

// Nothing runs, so there is nothing to order, time or replay.
CUresult cuStreamCreate(CUstream* out, unsigned) { return give_handle(out); }
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamWaitEvent(CUstream, CUevent, unsigned) { return CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent* out, unsigned) { return give_handle(out); }
CUresult cuEventDestroy(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent, CUstream) { return CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent) { return is_busy ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS; }
CUresult cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph, unsigned long long) {
  return give_handle(out);
}
CUresult cuGraphLaunch(CUgraphExec, CUstream) { return CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec) { return CUDA_SUCCESS; }

// It refuses what cuda.h says that the driver refuses.
CUresult cuTensorMapEncodeTiled(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  const auto start = std::bit_cast<CUdeviceptr>(address);
  bool is_valid = rank >= 1 && rank <= 5 && start != 0 && start % 16 == 0;
  for (cuuint32_t axis = 0; is_valid && axis < rank; ++axis) {
    is_valid = extents[axis] >= 1 && extents[axis] <= 1ULL << 32 && box[axis] >= 1 &&
               box[axis] <= 256 &&
               (axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ULL << 40));
  }
  if (!is_valid) return CUDA_ERROR_INVALID_VALUE;
  return in_context([&] {
    *out = {};
    record.tensor_maps.push_back(
        {start, {extents, extents + rank}, type, {strides, strides + rank - 1}});
  });
}

// Only the first version, like a driver from before 12.8.
#undef cuEventElapsedTime
extern "C" [[gnu::visibility("default")]] CUresult cuEventElapsedTime(float* out, CUevent,
                                                                      CUevent) {
  return give(out, 1.0F);
}
