#pragma once

#include <string>
#include <vector>

#include "kiln/kiln.hpp"

namespace kiln::runtime {

struct Finding {
  /// "cpu", "llvm", "driver", "wsl2", "cuda:0" and so on, "nvrtc", "cache", "bundle" or "remote".
  std::string topic;
  bool ok = false;
  std::string summary;
  /// What was tried, and what to do.
  std::vector<std::string> details;
};

/// Tries each thing that Kiln needs from this machine. A failure is a finding, never an exception.
std::vector<Finding> diagnose(const Options& options);

}  // namespace kiln::runtime
