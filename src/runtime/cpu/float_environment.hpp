#pragma once

#include <xmmintrin.h>

namespace kiln::runtime::cpu {

/// For its scope, this thread rounds to nearest, keeps subnormals and traps on nothing. Hosts
/// change these, often by accident: loading a library built with -ffast-math is enough.
class FloatEnvironment {
 public:
  FloatEnvironment() : host_(_mm_getcsr()) {
    if (differs()) _mm_setcsr(ieee_default);
  }
  FloatEnvironment(const FloatEnvironment&) = delete;
  FloatEnvironment& operator=(const FloatEnvironment&) = delete;
  ~FloatEnvironment() {
    if (differs()) _mm_setcsr(host_);
  }

 private:
  static constexpr unsigned ieee_default = 0x1f80;
  static constexpr unsigned status_flags = 0x3f;

  // Writing MXCSR stalls the pipeline, so the usual host pays only for one read.
  [[nodiscard]] bool differs() const { return (host_ & ~status_flags) != ieee_default; }

  unsigned host_;
};

}  // namespace kiln::runtime::cpu
