// How much of the machine this process may use.
#pragma once

#include <sched.h>

#include <array>
#include <filesystem>
#include <optional>

namespace kiln::runtime::cpu {

/// The CPUs of the main thread, which stands for the process: another may be pinned to one core.
class ProcessAffinity {
 public:
  ProcessAffinity();

  [[nodiscard]] int count() const;
  void apply_to_this_thread() const;

 private:
  // One cpu_set_t holds 1024 CPUs, and Linux allows 8192.
  std::array<cpu_set_t, 8> mask_{};
};

/// The tightest CPU quota of this process's cgroups and their ancestors, version 1 or 2, in whole
/// CPUs rounded up. `root` holds proc/ and sys/.
std::optional<int> cgroup_cpu_quota(const std::filesystem::path& root = "/");

}  // namespace kiln::runtime::cpu
