#include "src/runtime/cpu/launch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <utility>

#include "codegen/cpu/emit.hpp"
#include "ir/reduction.hpp"
#include "kiln/error.hpp"
#include "src/runtime/cpu/thread_pool.hpp"

namespace kiln::runtime::cpu {
namespace {

using codegen::cpu::StageFunction;

// Waking another thread costs about as much as this many elements.
constexpr std::int64_t elements_per_thread = 1 << 15;

class GrowingBuffer {
 public:
  void* at_least(std::size_t bytes) {
    if (bytes <= size_) return memory_.get();
    size_ = 0;
    memory_.reset(std::aligned_alloc(64, (bytes + 63) / 64 * 64));
    if (!memory_)
      throw DeviceError(fmt::format("cannot allocate {} bytes of workspace on the CPU", bytes));
    size_ = bytes;
    return memory_.get();
  }

 private:
  std::unique_ptr<void, decltype(&std::free)> memory_{nullptr, std::free};
  std::size_t size_ = 0;
};

void join_totals(const Step& step) {
  const codegen::Launch& launch = step.launch;
  auto* partials = reinterpret_cast<std::uint64_t*>(step.records[0][launch.partials]);
  const auto chunks = static_cast<std::int64_t>(step.records[0][launch.partial_count]);
  for (std::size_t i = 0; i < launch.totals.size(); ++i) {
    const auto [combiner, dtype] = launch.totals[i];
    partials[i] = ir::join_chunks(combiner, dtype, partials + i, chunks, launch.words_per_chunk);
  }
}

/// `ends` gets the number of chunks in each member and all before it.
bool run_parallel(const Step& step, std::vector<std::uint64_t>& ends, int max_threads) {
  ends.clear();
  std::int64_t total = 0;
  for (const std::uint64_t* record : step.records)
    ends.push_back(total += chunks_of(step.launch, record));
  const auto run = [&](std::int64_t first, std::int64_t last) {
    thread_local GrowingBuffer local;
    void* memory = local.at_least(step.launch.local_bytes);
    auto member = std::upper_bound(ends.begin(), ends.end(), first) - ends.begin();
    for (; first < last; ++member) {
      const auto start = static_cast<std::int64_t>(member > 0 ? ends[member - 1] : 0);
      const auto end = std::min(static_cast<std::int64_t>(ends[member]), last);
      reinterpret_cast<StageFunction>(step.function)(step.records[member], memory, first - start,
                                                     end - start);
      first = end;
    }
  };
  // A chunk of 1 is a grid's program, which may be any amount of work.
  const std::int64_t chunk = step.launch.chunk;
  const std::int64_t worthwhile = chunk == 1 ? total : total / (elements_per_thread / chunk);
  if (worthwhile <= 1 || max_threads == 1) {
    run(0, total);
  } else {
    const int allowed = max_threads > 0 ? max_threads : available_threads();
    parallel_for(total, static_cast<int>(std::min<std::int64_t>(worthwhile, allowed)), run);
  }
  return total > 0;
}

}  // namespace

std::uint64_t launch(Job& job, void* workspace, int max_threads) {
  // A thread keeps a small workspace between calls, but does not sit on a large one.
  constexpr std::size_t most_kept = std::size_t{16} << 20;
  thread_local GrowingBuffer kept;
  GrowingBuffer temporary;
  if (const std::size_t size = job.workspace_size(); size > 0) {
    job.place_workspace(
        workspace != nullptr ? workspace : (size <= most_kept ? kept : temporary).at_least(size));
  }
  std::uint64_t launches = 0;
  int joined = -1;
  job.for_each_step([&](const Step& step) {
    if (step.launch.is_parallel()) {
      launches += run_parallel(step, job.buffer, max_threads) ? 1 : 0;
      return;
    }
    if (!step.launch.totals.empty() &&
        std::exchange(joined, step.launch.number) != step.launch.number) {
      join_totals(step);
    }
    for (const std::uint64_t* record : step.records) {
      reinterpret_cast<StageFunction>(step.function)(record, nullptr, 0, 0);
    }
    ++launches;
  });
  return launches;
}

}  // namespace kiln::runtime::cpu
