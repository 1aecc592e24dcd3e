#include "src/runtime/cuda/events.hpp"

#include <memory>
#include <utility>

#include "src/runtime/cuda/relaxed_capture.hpp"

namespace kiln::runtime::cuda {
namespace {

class Event {
 public:
  explicit Event(const Driver& driver) : driver_(driver) {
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
  const Driver& driver_;
  CUevent event_ = nullptr;
};

using HandOver = std::function<void(OpenDevice::Waiter)>;

constexpr std::string_view keeping_alive = "keeping a launch's tensors alive";

void hand_over_event(const Driver& driver, int device, CUstream stream, const HandOver& hand_over) {
  CUevent ended = nullptr;
  driver.check(driver.cuEventCreate(&ended, CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING),
               keeping_alive);
  const CUresult result = driver.cuEventRecord(ended, stream);
  hand_over([&driver, device, ended] {
    try {
      const DeviceScope scope(driver, device);
      const RelaxedCapture relaxed(driver);
      driver.cuEventSynchronize(ended);
      driver.cuEventDestroy(ended);
    } catch (const DeviceError&) {
      // A device that has failed runs nothing more, and the host's next use of it says so.
    }
  });
  driver.check(result, keeping_alive);
}

void hand_over_after_graph(const Driver& driver, CUstream stream, HandOver hand_over) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph graph = nullptr;
  driver.check(driver.get_capture_info(stream, &status, nullptr, &graph, nullptr, nullptr),
               keeping_alive);
  const auto give_back = [](void* held) {
    (*std::unique_ptr<HandOver>(static_cast<HandOver*>(held)))([] {});
  };
  CUuserObject object = nullptr;
  auto* held = new HandOver(std::move(hand_over));
  const CUresult result =
      driver.cuUserObjectCreate(&object, held, give_back, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  if (result != CUDA_SUCCESS) give_back(held);
  driver.check(result, keeping_alive);
  driver.check(driver.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE),
               keeping_alive);
}

}  // namespace

Seconds time_with_events(const Driver& driver, const std::function<void()>& work) {
  Event start(driver);
  Event stop(driver);
  start.record();
  work();
  stop.record();
  return stop.wait_and_measure_from(start);
}

void track_stream(const Driver& driver, int device, CUstream stream, HandOver hand_over) {
  const DeviceScope scope(driver, device);
  const RelaxedCapture relaxed(driver);
  // The legacy stream is never captured.
  if (stream != nullptr && driver.is_capturing(stream))
    return hand_over_after_graph(driver, stream, std::move(hand_over));
  hand_over_event(driver, device, stream, hand_over);
}

}  // namespace kiln::runtime::cuda
