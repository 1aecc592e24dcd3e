// Finding and compiling a binary takes locks, Kiln's and a compiler's. A child forked meanwhile
// would wait for them for ever, and an exit would destroy a compiler's globals while it uses them.
#pragma once

#include <chrono>
#include <optional>

namespace kiln::runtime {

/// Any number of threads may be inside at once, and sections nest. A fork waits until they have
/// left, so nothing inside may wait for the host.
class CriticalSection {
 public:
  /// Throws Error in the child of a fork that gave up waiting.
  CriticalSection();
  CriticalSection(const CriticalSection&) = delete;
  CriticalSection& operator=(const CriticalSection&) = delete;
  ~CriticalSection();
};

/// For a process that is exiting: waits for the other threads to leave, and keeps them out for
/// good. False if `patience` ran out first.
bool close_critical_sections(std::optional<std::chrono::milliseconds> patience);

}  // namespace kiln::runtime
