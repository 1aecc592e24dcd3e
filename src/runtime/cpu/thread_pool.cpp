// The pool has no lock and no queue. A caller claims idle workers one by one and offers each its
// job; when the items run out, it takes back the offers that nobody has woken up to accept.
#include "src/runtime/cpu/thread_pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <vector>

#include "src/runtime/cpu/event.hpp"
#include "src/runtime/cpu/float_environment.hpp"
#include "src/runtime/cpu/limits.hpp"
#include "src/runtime/cpu/thread.hpp"
#include "src/runtime/interrupt.hpp"

namespace kiln::runtime::cpu {
namespace {

constexpr std::size_t cache_line = 64;

/// One call of parallel_for. It lives on the caller's stack.
class Job {
 public:
  Job(std::int64_t count, int threads, Body body) : count_(count), threads_(threads), body_(body) {}

  /// Does one run of items, or returns false when none are left. Runs shrink toward the end, so
  /// that the threads finish together.
  bool step() noexcept {
    std::int64_t first = next_.load(std::memory_order_relaxed);
    std::int64_t last = 0;
    do {
      if (first >= count_) return false;
      last = first + std::max<std::int64_t>((count_ - first) / (4 * threads_), 1);
    } while (!next_.compare_exchange_weak(first, last, std::memory_order_relaxed));
    try {
      body_(first, last);
    } catch (...) {
      if (!failed_.test_and_set()) failure_ = std::current_exception();
      next_ = count_;
    }
    return true;
  }

  /// A worker's share.
  void help() {
    const Interrupt::Scope scope(interrupt_);
    while (step()) {
    }
  }

  void join() { ++members_; }

  /// The job may be gone when this returns.
  void leave() {
    if (--members_ == 0) finished_.signal();
  }

  /// The caller's way to leave.
  void finish() {
    if (--members_ > 0) {
      // Only this thread can ask the host whether the workers should stop.
      while (!finished_.wait(poll_interval)) should_stop();
    }
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::int64_t count_;
  std::int64_t threads_;
  Body body_;
  Interrupt* interrupt_ = Interrupt::current();
  std::atomic_flag failed_;
  std::exception_ptr failure_;
  alignas(cache_line) std::atomic<std::int64_t> next_ = 0;
  alignas(cache_line) std::atomic<int> members_ = 1;
  Event finished_;
};

class alignas(cache_line) Worker {
 public:
  /// False if the worker is busy. One whose thread cannot start stays busy for good.
  bool offer(Job& job) {
    if (claimed_.load(std::memory_order_relaxed) || claimed_.exchange(true)) return false;
    if (!started_) started_ = start_thread(serve, this);
    if (!started_) return false;
    job.join();
    offer_ = &job;
    wake_.signal();
    return true;
  }

  void withdraw(Job& job) {
    Job* expected = &job;
    if (offer_.load() == &job && offer_.compare_exchange_strong(expected, nullptr)) release(job);
  }

 private:
  void release(Job& job) {
    claimed_ = false;
    job.leave();
  }

  [[noreturn]] static void* serve(void* worker) {
    auto& self = *static_cast<Worker*>(worker);
    pthread_setname_np(pthread_self(), "kiln-worker");
    // A thread inherits both of these from whichever caller happened to start it.
    ProcessAffinity().apply_to_this_thread();
    const FloatEnvironment environment;
    for (;;) {
      self.wake_.wait();
      Job* job = self.offer_.exchange(nullptr);
      if (job == nullptr) continue;
      job->help();
      self.release(*job);
    }
  }

  std::atomic<bool> claimed_ = false;
  /// Belongs to whoever holds the claim.
  bool started_ = false;
  std::atomic<Job*> offer_ = nullptr;
  Event wake_;
};

using Pool = std::vector<Worker>;

/// Never destroyed, since workers run until the process ends. A forked child has none of their
/// threads, so it forgets the pool, in whatever state, and makes its own.
std::atomic<Pool*> current_pool = nullptr;

Pool& pool() {
  Pool* existing = current_pool.load(std::memory_order_acquire);
  if (existing != nullptr) return *existing;

  // Unlike a guarded static, pthread_once recovers from a fork in the middle of it.
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] { pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; }); });

  const int cpus = ProcessAffinity().count();
  auto made = std::make_unique<Pool>(std::min(cpus, cgroup_cpu_quota().value_or(cpus)) - 1);
  return current_pool.compare_exchange_strong(existing, made.get()) ? *made.release() : *existing;
}

}  // namespace

int available_threads() { return static_cast<int>(pool().size()) + 1; }

void parallel_for(std::int64_t count, int max_threads, Body body) {
  if (count <= 0) return;
  int threads = count == 1 || max_threads == 1 ? 1 : available_threads();
  if (max_threads > 0) threads = std::min(threads, max_threads);
  if (count < threads) threads = static_cast<int>(count);
  if (threads == 1) {
    body(0, count);
    return;
  }

  Pool& workers = pool();
  Job job(count, threads, body);
  int missing = threads - 1;
  do {
    for (auto worker = workers.begin(); missing > 0 && worker != workers.end(); ++worker) {
      if (worker->offer(job)) --missing;
    }
  } while (job.step());
  for (Worker& worker : workers) worker.withdraw(job);
  job.finish();
}

}  // namespace kiln::runtime::cpu
