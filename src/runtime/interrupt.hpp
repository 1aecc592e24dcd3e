// How a host stops a long call, as Python does on Ctrl-C.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <utility>

namespace kiln::runtime {

/// Ends a call that its host has stopped. It is no Error, since nothing may recover from it.
class Interrupted : public std::exception {
 public:
  [[nodiscard]] const char* what() const noexcept override { return "the call was interrupted"; }
};

/// One call's link to its host. A call that has none runs to its end.
class Interrupt {
 public:
  /// Whether to stop. It is asked on the thread that made the Interrupt, and may call Kiln.
  using Check = bool (*)();

  /// For its scope, the thread works for the call that has `interrupt`, which may be null.
  class Scope {
   public:
    explicit Scope(Interrupt* interrupt)
        : home_(current_), outer_(std::exchange(home_, interrupt)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { home_ = outer_; }

   private:
    Interrupt*& home_;
    Interrupt* outer_;
  };

  explicit Interrupt(Check check) : check_(check) {}

  static Interrupt* current() { return current_; }

  /// Asks the host now and then, but not at first, so that a short call is never left half done.
  /// Any thread of the call may poll.
  bool poll();
  [[nodiscard]] bool is_requested() const { return is_requested_.load(std::memory_order_relaxed); }

 private:
  static inline thread_local Interrupt* current_ = nullptr;

  Check check_;
  pthread_t owner_ = pthread_self();
  std::chrono::nanoseconds next_check_{};
  std::atomic<bool> is_requested_ = false;
};

/// How often a thread that only waits should poll.
inline constexpr std::chrono::milliseconds poll_interval{50};

/// Polls the current call's Interrupt, if it has one.
inline bool should_stop() {
  Interrupt* const interrupt = Interrupt::current();
  return interrupt != nullptr && interrupt->poll();
}

inline void throw_if_interrupted() {
  if (should_stop()) throw Interrupted();
}

/// For work that cannot poll, such as a compiler's. If the call has an Interrupt, `work` runs on
/// another thread, where it goes on after Interrupted is thrown here. So it must own all it uses.
void run_abandonable(std::function<void()> work);
bool has_abandoned_work();

}  // namespace kiln::runtime
