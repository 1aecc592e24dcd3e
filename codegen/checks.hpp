// How generated code tells the host that a `require` has failed on the device.
//
// The first thread of a call to fail sets the call's verdict, which stops its later stages, and
// fills in a Failure. The host reads that without waiting: on a GPU it lies in pinned host memory.
#pragma once

#include <array>
#include <cstdint>

#include "ir/limits.hpp"

namespace kiln::codegen {

struct Launch;

struct Failure {
  enum State : std::uint64_t { none, being_written, ready };

  std::uint64_t state;
  const Launch* launch;
  /// An index into the launch's `checks`.
  std::uint64_t check;
  /// The position in a list, or -1.
  std::int64_t member;
  std::array<std::uint64_t, ir::limits::message_values> values;
};

/// What a GPU launch is told, if it checks or may follow a check. device/checks.cuh has its twin.
struct Checking {
  /// The address of a word of workspace, or 0 if the call checks nothing. The call has failed when
  /// that word equals `ticket`, which no earlier call had, so nothing needs to clear it.
  std::uint64_t verdict = 0;
  std::uint64_t ticket = 0;
  std::uint64_t failure = 0;
  const Launch* launch = nullptr;
};

}  // namespace kiln::codegen
