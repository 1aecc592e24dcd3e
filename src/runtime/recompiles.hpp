#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>

#include "cache/key.hpp"
#include "ir/kernel.hpp"

namespace kiln::runtime {

/// Notices a kernel that is compiled again and again because one thing in its key keeps changing.
class Recompiles {
 public:
  /// Returns a warning, at most once for each kernel, or else nothing.
  std::string count(const ir::Kernel& kernel, const cache::Key& compiled);

 private:
  struct History {
    std::map<std::string, std::set<std::string>> values_by_field;
    bool has_warned = false;
  };

  std::mutex mutex_;
  /// By name and parameters.
  std::map<std::string, History> kernels_;
};

}  // namespace kiln::runtime
