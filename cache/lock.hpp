// Locks between processes. A holder that runs shows it several times in each `patience`, so a
// waiter can tell a long job from a holder that a signal, a debugger or a cgroup has stopped.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <thread>

#include "cache/file.hpp"

namespace kiln::cache {

/// How long a holder may show no sign of life. Some file systems keep times in whole seconds.
inline constexpr std::chrono::milliseconds lock_patience = std::chrono::seconds(2);

/// An empty folder as a lock, since mkdir is atomic on every file system. Its holder keeps setting
/// its modification time, and one that stays unchanged for `patience` is removed.
///
/// After `deadline`, if the folder cannot be made or removed, or if a file is in its place or in
/// it, the caller goes on without it.
class FolderLock {
 public:
  FolderLock(std::filesystem::path path, std::chrono::milliseconds patience,
             std::chrono::milliseconds deadline);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  /// Whether a waiter has removed the folder, as it does while this process is stopped.
  [[nodiscard]] bool was_broken() const;

 private:
  std::filesystem::path path_;
  bool is_held_ = false;
  /// While it is open, no later holder's folder can have the same inode number.
  std::optional<File> folder_;
  std::jthread heartbeat_;
};

/// An advisory lock on one byte of a file, which may lie past its end. It belongs to the open
/// File, so it excludes threads as well as processes, and it ends when its holder dies. The holder
/// also keeps moving a second lock, its pulse, among the 2^32 bytes from (offset + 1) * 2^32.
///
/// After `deadline`, or once the pulse has stayed in place for `lock_patience`, the caller goes on
/// without it. On a file system without such locks, it is a FolderLock named after `subject`, with
/// ".lock" added.
class ByteLock {
 public:
  ByteLock(const File& file, std::int64_t offset, const std::filesystem::path& subject,
           std::chrono::milliseconds deadline);
  ByteLock(const ByteLock&) = delete;
  ByteLock& operator=(const ByteLock&) = delete;
  ~ByteLock();

 private:
  void move_pulse();
  /// Where another holder's pulse is, or else 0.
  [[nodiscard]] std::int64_t find_pulse() const;

  int descriptor_;
  std::int64_t offset_;
  std::int64_t pulse_ = 0;
  std::optional<FolderLock> substitute_;
  std::jthread heartbeat_;
};

}  // namespace kiln::cache
