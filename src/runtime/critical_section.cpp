#include "src/runtime/critical_section.hpp"

#include <pthread.h>

#include <condition_variable>
#include <mutex>

#include "kiln/error.hpp"

namespace kiln::runtime {
namespace {

/// A fork cannot be interrupted, and a compile may take minutes.
constexpr std::chrono::seconds patience_of_fork{30};

struct Gate {
  std::mutex mutex;
  std::condition_variable changed;
  int inside = 0;
  /// The forks and exits that keep threads from entering.
  int closers = 0;
  bool has_stale_locks = false;
};

/// Never destroyed. A forked child leaves its parent's behind, in whatever state.
Gate* gate = nullptr;
thread_local int depth = 0;

void make_gate() {
  // Unlike a guarded static, pthread_once recovers from a fork in the middle of it.
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    gate = new Gate;
    pthread_atfork([] { close_critical_sections(patience_of_fork); },
                   [] {
                     const std::lock_guard lock(gate->mutex);
                     --depth;
                     --gate->closers;
                     gate->changed.notify_all();
                   },
                   [] {
                     const int own = --depth > 0 ? 1 : 0;
                     gate =
                         new Gate{.inside = own,
                                  .has_stale_locks = gate->has_stale_locks || gate->inside > own};
                   });
  });
}

}  // namespace

CriticalSection::CriticalSection() {
  if (depth == 0) {
    make_gate();
    std::unique_lock lock(gate->mutex);
    if (gate->has_stale_locks) {
      throw Error(
          "cannot load a kernel in a process that was forked during another thread's long compile; "
          "fork after that compile, or start child processes with spawn");
    }
    gate->changed.wait(lock, [] { return gate->closers == 0; });
    ++gate->inside;
  }
  ++depth;
}

CriticalSection::~CriticalSection() {
  if (--depth > 0) return;
  const std::lock_guard lock(gate->mutex);
  --gate->inside;
  gate->changed.notify_all();
}

bool close_critical_sections(std::optional<std::chrono::milliseconds> patience) {
  make_gate();
  // From here on this thread passes as one that is inside, so the host's handlers may call Kiln.
  const int own = depth++ > 0 ? 1 : 0;
  std::unique_lock lock(gate->mutex);
  ++gate->closers;
  const auto is_empty = [own] { return gate->inside <= own; };
  if (patience) return gate->changed.wait_for(lock, *patience, is_empty);
  gate->changed.wait(lock, is_empty);
  return true;
}

}  // namespace kiln::runtime
