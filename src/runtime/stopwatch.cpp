#include "src/runtime/stopwatch.hpp"

namespace kiln::runtime {
namespace {

class Event {
 public:
  explicit Event(const cuda::Driver& driver) : driver_(driver) {
    driver_.check(driver_.cuEventCreate(&event_, CU_EVENT_DEFAULT), "making an event");
  }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { driver_.cuEventDestroy(event_); }

  void record() { driver_.check(driver_.cuEventRecord(event_, nullptr), "recording an event"); }

  Seconds wait_and_measure_from(const Event& start) {
    driver_.check(driver_.cuEventSynchronize(event_), "waiting for the GPU");
    float elapsed = 0;
    driver_.check(driver_.cuEventElapsedTime(&elapsed, start.event_, event_), "reading an event");
    return std::chrono::duration<double, std::milli>(elapsed);
  }

 private:
  const cuda::Driver& driver_;
  CUevent event_ = nullptr;
};

}  // namespace

Seconds time_on(const cuda::Driver* driver, const std::function<void()>& work) {
  if (driver == nullptr) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::steady_clock::now() - start;
  }
  Event start(*driver);
  Event stop(*driver);
  start.record();
  work();
  stop.record();
  return stop.wait_and_measure_from(start);
}

}  // namespace kiln::runtime
