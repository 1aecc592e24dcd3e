#include "tools/cli/measure.hpp"

#include <algorithm>
#include <cstring>
#include <memory>

#include "src/runtime/buffer.hpp"

namespace kiln::cli {
namespace {

using Work = std::function<void()>;

constexpr int bandwidth_rounds = 15;

/// Work runs back to back, so that each launch overlaps the one before it, as in a training loop.
Sampler batched(const Processor& processor, const Work& work) {
  constexpr Seconds shortest_batch = std::chrono::milliseconds(20);
  constexpr int largest_batch = 512;
  const auto time_of = [&processor, work](int count) {
    return processor.time([&] {
      for (int i = 0; i < count; ++i) work();
    });
  };
  time_of(1);
  int count = 1;
  while (count < largest_batch && time_of(count) < shortest_batch) count *= 2;
  return [time_of, count] { return time_of(count) / count; };
}

/// Memory like that of a call's tensors.
std::shared_ptr<std::byte> memory_on(const Processor& processor, std::size_t size) {
  if (processor.target().has_own_memory()) {
    const auto buffer = std::make_shared<runtime::Buffer>(processor.opened(), size);
    return {buffer, static_cast<std::byte*>(buffer->data())};
  }
  const auto memory = std::make_shared<HostMemory>(size);
  // Pages that were never written all share one page of zeros, which would stay in the cache.
  std::memset(memory->bytes().data(), 1, size);
  return {memory, memory->bytes().data()};
}

Work plain_copy(const Processor& processor, std::size_t size) {
  const std::size_t half = HostMemory::round_up(size);
  return [&device = processor.opened(), memory = memory_on(processor, 2 * half), half, size] {
    device.copy(runtime::OpenDevice::Direction::within_device, memory.get() + half, memory.get(),
                size, nullptr);
  };
}

}  // namespace

Seconds median(std::vector<Seconds> samples) {
  const auto middle = samples.begin() + std::ssize(samples) / 2;
  std::nth_element(samples.begin(), middle, samples.end());
  return *middle;
}

Medians alternate(int rounds, const Sampler& subject, const Sampler& peer) {
  std::vector<Seconds> of_subject;
  std::vector<Seconds> of_peer;
  for (int round = 0; round < rounds; ++round) {
    if (round % 2 == 0) of_peer.push_back(peer());
    of_subject.push_back(subject());
    if (round % 2 == 1) of_peer.push_back(peer());
  }
  return {median(of_subject), median(of_peer)};
}

Bandwidth measure_bandwidth(const Call& call, const PlacedCall& placed,
                            const Processor& processor) {
  const std::uint64_t bytes = call.bytes_moved();
  const std::size_t copied = std::max<std::size_t>(bytes / 2, 1);
  const Sampler kernel = batched(processor, [&] { call.kernel(placed.arguments()); });
  const Sampler copy = batched(processor, plain_copy(processor, copied));
  const Medians medians = alternate(bandwidth_rounds, kernel, copy);
  return {bytes, medians.subject, medians.peer};
}

}  // namespace kiln::cli
