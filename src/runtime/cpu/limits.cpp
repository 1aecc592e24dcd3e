#include "src/runtime/cpu/limits.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>

namespace kiln::runtime::cpu {
namespace {

namespace fs = std::filesystem;

/// No limit is spelled "max" in version 2, which does not parse, and -1 in version 1.
std::optional<int> quota_in(const fs::path& group) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (std::ifstream version_2(group / "cpu.max"); version_2) {
    version_2 >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return {};
  return static_cast<int>(std::min<std::int64_t>((quota - 1) / period + 1, INT32_MAX));
}

}  // namespace

ProcessAffinity::ProcessAffinity() { sched_getaffinity(getpid(), sizeof mask_, mask_.data()); }

int ProcessAffinity::count() const { return std::max(CPU_COUNT_S(sizeof mask_, mask_.data()), 1); }

void ProcessAffinity::apply_to_this_thread() const {
  sched_setaffinity(0, sizeof mask_, mask_.data());
}

std::optional<int> cgroup_cpu_quota(const fs::path& root) {
  std::optional<int> tightest;
  std::ifstream groups(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string name;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, name)) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const fs::path mount = root / (is_version_2 ? "sys/fs/cgroup" : "sys/fs/cgroup/cpu");
    // A container may mount its own group as the top, where this walk ends.
    for (fs::path group = fs::path(name).relative_path();; group = group.parent_path()) {
      const std::optional<int> quota = quota_in(mount / group);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      if (group.empty()) break;
    }
  }
  return tightest;
}

}  // namespace kiln::runtime::cpu
