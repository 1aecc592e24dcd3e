// One line of what `kiln doctor` reports.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "kiln/detail/text.hpp"

namespace kiln::runtime {

struct Finding {
  /// "cpu", "llvm", "driver", "wsl2", "cuda:0" and so on, "nvrtc", "cache", "bundle" or "remote".
  std::string topic;
  bool ok = false;
  std::string summary;
  /// What was tried, and what to do.
  std::vector<std::string> details;
  /// Whether the topic is a device that works, and has a compiler that does.
  bool is_ready_device = false;
};

/// A check returns a report or throws one: a summary, then a line for each detail.
Finding examine(std::string topic, const std::function<std::string()>& check);

inline std::string shown(const std::filesystem::path& path) {
  return detail::printable(path.native());
}

}  // namespace kiln::runtime
