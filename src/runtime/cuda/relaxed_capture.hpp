#pragma once

#include "src/runtime/cuda/driver.hpp"

namespace kiln::runtime::cuda {

/// While any thread captures a graph, the driver refuses calls that allocate, and spoils the
/// capture. For its scope, this lets the calling thread make them.
class RelaxedCapture {
 public:
  /// A failure here is left for the call in the scope to report, if it matters to that call.
  explicit RelaxedCapture(const Driver& driver)
      : driver_(driver),
        exchanged_(driver.cuThreadExchangeStreamCaptureMode(&mode_) == CUDA_SUCCESS) {}
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() {
    if (exchanged_) driver_.cuThreadExchangeStreamCaptureMode(&mode_);
  }

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool exchanged_;
};

}  // namespace kiln::runtime::cuda
