// Giving up the GIL, taking signals meanwhile, and surviving Python's exit.
//
// Once Python is exiting, it ends a daemon thread that asks for the GIL by unwinding its stack,
// which aborts the process at the first destructor, Kiln's or a framework's. So from just before
// then, a daemon thread that is in Kiln sleeps for good instead.
#pragma once

#include <nanobind/nanobind.h>

#include "src/runtime/interrupt.hpp"

namespace kiln::python {

/// The scope in which a thread runs Kiln's code with the GIL, and may call a framework's.
class InsideKiln {
 public:
  InsideKiln() { enter(); }
  InsideKiln(const InsideKiln&) = delete;
  InsideKiln& operator=(const InsideKiln&) = delete;
  ~InsideKiln() { --threads_; }

  /// Has Python call Kiln when it exits.
  static void watch_for_exit();

 private:
  friend class GilReleased;

  static void enter() {
    if (exiting_thread_ != nullptr) [[unlikely]]
      sleep_unless_exiting_thread();
    ++threads_;
  }
  static void sleep_unless_exiting_thread();
  static void begin_exit();

  // The GIL guards these.
  static inline int threads_ = 0;
  static inline PyThreadState* exiting_thread_ = nullptr;
};

/// It must lie within an InsideKiln.
class GilReleased {
 public:
  GilReleased() {
    --InsideKiln::threads_;
    state_ = PyEval_SaveThread();
  }
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased();

 private:
  PyThreadState* state_;
};

/// Runs Python's signal handlers, and leaves the error set if one raises. It takes the GIL.
bool signal_handler_raises();

/// Runs `work` without the GIL. If a signal handler raises meanwhile, so does this.
template <typename Work>
void run_interruptibly(const Work& work) {
  runtime::Interrupt interrupt(signal_handler_raises);
  try {
    const runtime::Interrupt::Scope scope(&interrupt);
    const GilReleased released;
    work();
  } catch (const std::exception&) {
    if (!interrupt.is_requested()) throw;
  }
  if (interrupt.is_requested()) throw nanobind::python_error();
}

}  // namespace kiln::python
