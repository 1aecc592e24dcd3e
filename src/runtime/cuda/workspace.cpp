#include "src/runtime/cuda/workspace.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <list>
#include <mutex>
#include <utility>

#include "src/runtime/cuda/relaxed_capture.hpp"

namespace kiln::runtime::cuda {
namespace {

constexpr std::string_view allocating = "allocating the workspace";

}  // namespace

struct Workspace::Block {
  const Driver* driver;
  unsigned long long context;
  CUdeviceptr address = 0;
  std::size_t size = 0;
  /// Follows the last call that used it.
  CUevent released = nullptr;
  std::atomic<bool> is_taken = true;
};

// Even on a stream that is not capturing, these calls would spoil another thread's capture.
void* Workspace::allocate(std::size_t bytes, int device, Source source) {
  const RelaxedCapture relaxed(driver_);
  source_ = source;
  if (source == Source::kept_blocks) {
    take_block(bytes);
  } else {
    driver_.check(driver_.cuMemAllocFromPoolAsync(&address_, bytes, driver_.pool(device), stream_),
                  allocating);
  }
  return std::bit_cast<void*>(address_);
}

void Workspace::take_block(std::size_t bytes) {
  static std::mutex mutex;
  // A graph may give its block back while the process exits.
  static auto& blocks = *new std::list<Block>;
  unsigned long long context = 0;
  driver_.check(driver_.cuCtxGetId(nullptr, &context), allocating);
  const bool is_capturing = driver_.is_capturing(stream_);
  {
    const std::lock_guard lock(mutex);
    // A graph cannot wait for work outside it, so it takes only a block that is idle.
    const auto found = std::ranges::find_if(blocks, [&](const Block& block) {
      return block.driver == &driver_ && block.context == context && block.size >= bytes &&
             !block.is_taken && (!is_capturing || driver_.cuEventQuery(block.released) == 0);
    });
    block_ = found != blocks.end() ? &*found : &blocks.emplace_back(&driver_, context);
    block_->is_taken = true;
  }
  if (block_->size == 0) {
    // Freeing would wait for the GPU. Sizes that double bound what is kept instead.
    const std::size_t size = std::bit_ceil(std::max<std::size_t>(bytes, 1 << 16));
    driver_.check(driver_.cuMemAlloc(&block_->address, size), allocating);
    driver_.check(driver_.cuEventCreate(&block_->released, CU_EVENT_DISABLE_TIMING), allocating);
    const std::lock_guard lock(mutex);
    block_->size = size;
  }
  address_ = block_->address;
  if (!is_capturing)
    return driver_.check(driver_.cuStreamWaitEvent(stream_, block_->released, 0), allocating);

  Block* const block = std::exchange(block_, nullptr);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph graph = nullptr;
  CUuserObject owner = nullptr;
  const auto give_back = [](void* held) { static_cast<Block*>(held)->is_taken = false; };
  driver_.check(driver_.get_capture_info(stream_, &status, nullptr, &graph, nullptr, nullptr),
                allocating);
  driver_.check(
      driver_.cuUserObjectCreate(&owner, block, give_back, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
      allocating);
  driver_.check(driver_.cuGraphRetainUserObject(graph, owner, 1, CU_GRAPH_USER_OBJECT_MOVE),
                allocating);
}

void Workspace::release() {
  const RelaxedCapture relaxed(driver_);
  if (source_ == Source::pool) {
    driver_.cuMemFreeAsync(address_, stream_);
  } else if (block_ != nullptr) {
    driver_.cuEventRecord(block_->released, stream_);
    block_->is_taken = false;
  }
}

}  // namespace kiln::runtime::cuda
