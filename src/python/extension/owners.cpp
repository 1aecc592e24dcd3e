#include "src/python/extension/owners.hpp"

#include <condition_variable>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "src/python/extension/gil.hpp"

namespace kiln::python {
namespace {

namespace nb = nanobind;

struct Launch {
  std::vector<nb::object> owners;
  runtime::OpenDevice::Waiter wait;
};

/// Releases owners on a daemon thread, since the framework may be waiting for their memory and no
/// further call may come.
class Releaser {
 public:
  /// Never destroyed: it holds Python objects, and static destructors run after Python has gone.
  static Releaser& get() {
    static Releaser& instance = *new Releaser;
    return instance;
  }

  /// Needs no GIL.
  void add(Launch launch) {
    const std::lock_guard lock(mutex_);
    pending_.push_back(std::move(launch));
    added_.notify_one();
  }

  void start() {
    if (std::exchange(has_thread_, true)) return;
    try {
      nb::module_::import_("_thread").attr("start_new_thread")(
          nb::cpp_function([this] { serve(); }), nb::tuple());
    } catch (const nb::python_error& error) {
      // Python starts no thread while it exits. The owners stay, and the next call tries again.
      has_thread_ = false;
      if (!error.matches(PyExc_RuntimeError)) throw;
    }
  }

 private:
  /// It takes all that are pending at once, so it keeps up however seldom it gets the GIL.
  [[noreturn]] void serve() {
    const InsideKiln inside;
    for (std::vector<Launch> batch;; batch.clear()) {
      const GilReleased released;
      {
        std::unique_lock lock(mutex_);
        added_.wait(lock, [&] { return !pending_.empty(); });
        batch.swap(pending_);
      }
      for (const Launch& launch : batch) launch.wait();
    }
  }

  std::mutex mutex_;
  std::condition_variable added_;
  std::vector<Launch> pending_;
  /// The GIL guards it.
  bool has_thread_ = false;
};

}  // namespace

void keep_until_done(std::span<const nb::object> owners, const runtime::OpenDevice& device,
                     void* stream) {
  Releaser::get().start();
  // Only a thread with the GIL may drop the owners, so the callback moves them and never copies.
  const auto held = std::make_shared<std::vector<nb::object>>(owners.begin(), owners.end());
  // A call to the driver can block behind a host callback that wants the GIL.
  const GilReleased released;
  device.track(stream, [held](runtime::OpenDevice::Waiter wait) {
    Releaser::get().add({std::move(*held), std::move(wait)});
  });
}

}  // namespace kiln::python
