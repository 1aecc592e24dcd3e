#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xmmintrin.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <ctime>
#include <optional>

namespace kiln::runtime::cpu {

/// Wakes one waiting thread. The waiter may destroy it as soon as wait() returns, which neither a
/// condition variable nor std::atomic's notify allows without a lock.
class Event {
 public:
  void signal() {
    if (state_.exchange(signalled) == sleeping) futex(&state_, FUTEX_WAKE_PRIVATE, 1);
  }

  /// Returns true after a signal, and clears it. With a `timeout`, it may return false instead.
  bool wait(std::optional<std::chrono::nanoseconds> timeout = std::nullopt) {
    spin();
    std::uint32_t expected = clear;
    state_.compare_exchange_strong(expected, sleeping);
    const auto nanoseconds = timeout.value_or(std::chrono::nanoseconds()).count();
    const timespec limit{nanoseconds / std::nano::den, nanoseconds % std::nano::den};
    while (state_.load() == sleeping) {
      futex(&state_, FUTEX_WAIT_PRIVATE, sleeping, timeout ? &limit : nullptr);
      if (timeout && state_.load() == sleeping) return false;
    }
    state_.exchange(clear);
    return true;
  }

 private:
  static constexpr std::uint32_t clear = 0, signalled = 1, sleeping = 2;
  /// Long enough to bridge two launches, and about what falling asleep and waking would cost.
  static constexpr std::chrono::microseconds spin_time{50};

  static void futex(void* word, int operation, std::uint32_t value,
                    const timespec* timeout = nullptr) {
    syscall(SYS_futex, word, operation, value, timeout, nullptr, 0);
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
