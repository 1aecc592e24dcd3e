#include "src/runtime/interrupt.hpp"

#include <ctime>
#include <future>
#include <memory>

#include "src/runtime/cpu/float_environment.hpp"
#include "src/runtime/cpu/thread.hpp"

namespace kiln::runtime {
namespace {

constexpr std::chrono::milliseconds first_check_after{250};

std::atomic<bool> has_abandoned = false;

/// Good to a few milliseconds, and several times quicker than steady_clock.
std::chrono::nanoseconds coarse_time() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

using Task = std::packaged_task<void()>;

void* run_task(void* task) {
  const cpu::FloatEnvironment ieee;
  const std::unique_ptr<Task> own(static_cast<Task*>(task));
  (*own)();
  return nullptr;
}

}  // namespace

bool Interrupt::poll() {
  if (is_requested() || pthread_equal(owner_, pthread_self()) == 0) return is_requested();
  const std::chrono::nanoseconds now = coarse_time();
  if (next_check_.count() == 0) next_check_ = now + first_check_after;
  if (now < next_check_) return false;
  const Scope outside(nullptr);
  is_requested_ = check_();
  next_check_ = coarse_time() + poll_interval;
  return is_requested();
}

void run_abandonable(std::function<void()> work) {
  if (Interrupt::current() == nullptr) return work();
  throw_if_interrupted();
  auto* task = new Task(std::move(work));
  std::future<void> result = task->get_future();
  if (!cpu::start_thread(run_task, task)) run_task(task);
  while (result.wait_for(poll_interval) != std::future_status::ready) {
    if (!should_stop()) continue;
    has_abandoned = true;
    throw Interrupted();
  }
  result.get();
}

bool has_abandoned_work() { return has_abandoned; }

}  // namespace kiln::runtime
