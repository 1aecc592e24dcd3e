#pragma once

#include <string_view>

namespace kiln::codegen {

/// What ptxas reports of a cubin. With several kernels, each figure is the largest.
struct Resources {
  int registers = 0;
  /// The bytes stored to make room in registers.
  int spill_bytes = 0;
  /// Static shared memory only.
  int shared_bytes = 0;
  /// Whether ptxas gave up overlapping asynchronous instructions, which compiles but runs slowly.
  bool serialized = false;
};

/// Reads the log of Nvrtc::compile.
Resources resources_in(std::string_view log);

}  // namespace kiln::codegen
