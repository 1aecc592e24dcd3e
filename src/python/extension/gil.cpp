#include "src/python/extension/gil.hpp"

#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "src/runtime/critical_section.hpp"

namespace kiln::python {
namespace {

namespace nb = nanobind;
using namespace std::chrono_literals;

[[noreturn]] void sleep_for_good() {
  for (;;) pause();
}

/// Runs between Python's end and the C library's exit handlers, which destroy the globals of NVRTC
/// and LLVM. A daemon thread's compile is waited for. One that the user has interrupted is not, so
/// those handlers are skipped, as they are when a KeyboardInterrupt ends Python.
void outlast_compilers() {
  if (!runtime::has_abandoned_work()) {
    runtime::close_critical_sections(std::nullopt);
  } else if (!runtime::close_critical_sections(200ms)) {
    on_exit(
        [](int status, void* /*argument*/) {
          std::fflush(nullptr);
          _exit(status);
        },
        nullptr);
  }
}

}  // namespace

void InsideKiln::sleep_unless_exiting_thread() {
  if (PyThreadState_Get() == exiting_thread_) return;
  PyEval_SaveThread();
  sleep_for_good();
}

void InsideKiln::begin_exit() {
  exiting_thread_ = PyThreadState_Get();
  // A thread may be stuck in a framework, so the wait has an end.
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  while (threads_ > 0 && std::chrono::steady_clock::now() < deadline) {
    const nb::gil_scoped_release released;
    std::this_thread::sleep_for(1ms);
  }
}

// Another `atexit` function may yet wait for a daemon thread. Python drops their arguments only
// after it has run them all, so the capsule's destructor comes last. It also comes when a forked
// child clears the functions unrun.
void InsideKiln::watch_for_exit() {
  static bool have_functions_run = false;
  const nb::capsule last(&have_functions_run, [](void* /*flag*/) noexcept {
    if (have_functions_run) begin_exit();
  });
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function([](nb::handle /*last*/) { have_functions_run = true; }), last);
  Py_AtExit(outlast_compilers);
  pthread_atfork(nullptr, nullptr, [] { threads_ = 0; });
}

GilReleased::~GilReleased() {
  try {
    PyEval_RestoreThread(state_);
  } catch (const abi::__forced_unwind&) {
    sleep_for_good();
  }
  InsideKiln::enter();
}

bool signal_handler_raises() {
  // Only the main thread runs handlers, and another would wait for the GIL in vain.
  if (gettid() != getpid()) return false;
  const nb::gil_scoped_acquire acquired;
  return PyErr_CheckSignals() != 0;
}

}  // namespace kiln::python
