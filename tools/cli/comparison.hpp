#pragma once

#include <cstdint>
#include <string>

#include "tools/cli/call.hpp"
#include "tools/cli/placed_call.hpp"

namespace kiln::cli {

struct Comparison {
  std::uint64_t elements = 0;
  std::uint64_t differing = 0;
  /// As a share of a tensor's largest finite magnitude. 0 demands equal bits.
  double tolerance = 0;
  /// Where the first difference is, and both values.
  std::string first_difference;
};

/// Runs the call again in the interpreter, and compares every tensor that it writes with `results`.
/// Elements agree when they have the same bits or are both NaN. The floats of a tiled kernel also
/// agree within a tolerance.
Comparison compare_with_interpreter(const Call& call, const PlacedCall& results,
                                    const std::string& kernel, Options options);

}  // namespace kiln::cli
