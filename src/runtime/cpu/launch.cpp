#include "src/runtime/cpu/launch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <utility>

#include "codegen/cpu/emit.hpp"
#include "ir/reduction.hpp"
#include "kiln/error.hpp"
#include "src/runtime/cpu/thread_pool.hpp"
#include "src/runtime/failure.hpp"
#include "src/runtime/interrupt.hpp"

namespace kiln::runtime::cpu {
namespace {

using codegen::cpu::StageFunction;

// Waking another thread costs about as much as this many elements.
constexpr std::int64_t elements_per_thread = 1 << 15;

struct Buffer {
  std::unique_ptr<void, decltype(&std::free)> memory{nullptr, std::free};
  std::size_t size = 0;
};

enum class Use : std::uint8_t { workspace, local };

/// Memory that a thread keeps between calls. It is taken away while in use, since a host that is
/// asked whether to stop may call Kiln again.
class BorrowedMemory {
 public:
  BorrowedMemory(Use use, std::size_t bytes) {
    if (bytes > 0) take(use, bytes);
  }
  BorrowedMemory(const BorrowedMemory&) = delete;
  BorrowedMemory& operator=(const BorrowedMemory&) = delete;
  ~BorrowedMemory() {
    if (home_ != nullptr) std::swap(buffer_, *home_);
  }

  [[nodiscard]] void* data() const { return buffer_.memory.get(); }

 private:
  void take(Use use, std::size_t bytes) {
    // A thread does not sit on a large workspace.
    constexpr std::size_t most_kept = std::size_t{16} << 20;
    thread_local std::array<Buffer, 2> kept;
    if (use == Use::local || bytes <= most_kept) {
      home_ = &kept[static_cast<std::size_t>(use)];
      std::swap(buffer_, *home_);
    }
    if (bytes <= buffer_.size) return;
    buffer_.memory.reset(std::aligned_alloc(64, (bytes + 63) / 64 * 64));
    if (!buffer_.memory)
      throw DeviceError(fmt::format("cannot allocate {} bytes of workspace on the CPU", bytes));
    buffer_.size = bytes;
  }

  Buffer buffer_;
  Buffer* home_ = nullptr;
};

/// A function that has been told to stop returns as if it had finished.
void call(const Step& step, const std::uint64_t* record, void* local, std::int64_t first,
          std::int64_t end, codegen::Failure* failure) {
  // A function polls only when it runs long, and a long list may be all short members.
  if (record != step.records.front()) throw_if_interrupted();
  reinterpret_cast<StageFunction>(step.function.handle)(record, local, first, end, failure,
                                                        should_stop);
  const Interrupt* const interrupt = Interrupt::current();
  if (interrupt != nullptr && interrupt->is_requested()) throw Interrupted();
}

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
bool run_parallel(const Step& step, std::vector<std::uint64_t>& ends, int max_threads,
                  codegen::Failure* failure) {
  ends.clear();
  std::int64_t total = 0;
  for (const std::uint64_t* record : step.records)
    ends.push_back(total += chunks_of(step.launch, record));
  const auto run = [&](std::int64_t first, std::int64_t last) {
    const BorrowedMemory local(Use::local, step.launch.local_bytes);
    auto member = std::upper_bound(ends.begin(), ends.end(), first) - ends.begin();
    for (; first < last; ++member) {
      const auto start = static_cast<std::int64_t>(member > 0 ? ends[member - 1] : 0);
      const auto end = std::min(static_cast<std::int64_t>(ends[member]), last);
      call(step, step.records[member], local.data(), first - start, end - start, failure);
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
  const std::size_t size = job.workspace_size();
  const BorrowedMemory own(Use::workspace, workspace != nullptr ? 0 : size);
  if (size > 0) job.place_workspace(workspace != nullptr ? workspace : own.data());
  std::uint64_t launches = 0;
  int joined = -1;
  const auto run = [&](const Step& step, codegen::Failure* failure) {
    if (step.launch.is_parallel()) {
      launches += run_parallel(step, job.buffer, max_threads, failure) ? 1 : 0;
      return;
    }
    if (!step.launch.totals.empty() &&
        std::exchange(joined, step.launch.number) != step.launch.number) {
      join_totals(step);
    }
    for (const std::uint64_t* record : step.records) call(step, record, nullptr, 0, 0, failure);
    ++launches;
  };
  job.for_each_step([&](const Step& step) {
    if (step.launch.checks.empty()) return run(step, nullptr);
    codegen::Failure failure{.launch = &step.launch};
    run(step, &failure);
    if (failure.state != codegen::Failure::none) throw ArgumentError(describe(failure));
  });
  return launches;
}

}  // namespace kiln::runtime::cpu
