#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xmmintrin.h>

#include <atomic>
#include <chrono>
#include <cstdint>

namespace kiln::runtime::cpu {

/// Wakes one waiting thread. The waiter may destroy it as soon as wait() returns, which neither a
/// condition variable nor std::atomic's notify allows without a lock.
class Event {
 public:
  void signal() {
    if (state_.exchange(signalled) == sleeping) futex(&state_, FUTEX_WAKE_PRIVATE, 1);
  }

  /// Returns after a signal, and clears it.
  void wait() {
    spin();
    std::uint32_t expected = clear;
    if (state_.compare_exchange_strong(expected, sleeping)) {
      while (state_.load() == sleeping) futex(&state_, FUTEX_WAIT_PRIVATE, sleeping);
    }
    state_.exchange(clear);
  }

 private:
  static constexpr std::uint32_t clear = 0, signalled = 1, sleeping = 2;
  /// Long enough to bridge two launches, and about what falling asleep and waking would cost.
  static constexpr std::chrono::microseconds spin_time{50};

  static void futex(void* word, int operation, std::uint32_t value) {
    syscall(SYS_futex, word, operation, value, nullptr, nullptr, 0);
  }

  void spin() const {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point deadline = Clock::now() + spin_time;
    while (state_.load(std::memory_order_relaxed) != signalled && Clock::now() < deadline) {
      _mm_pause();
    }
  }

  std::atomic<std::uint32_t> state_ = clear;
};

}  // namespace kiln::runtime::cpu
