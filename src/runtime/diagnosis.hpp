#pragma once

#include <vector>

#include "kiln/kiln.hpp"
#include "src/runtime/finding.hpp"

namespace kiln::runtime {

/// Tries each thing that Kiln needs from this machine. A failure is a finding, never an exception.
std::vector<Finding> diagnose(const Options& options);

}  // namespace kiln::runtime
