#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>

#include "cache/file.hpp"

namespace kiln::cache {

/// An empty folder as a lock, since mkdir is atomic on every file system. It outlives a holder that
/// dies, so one that stays unchanged for `patience` is removed.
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

 private:
  std::filesystem::path path_;
  bool is_held_ = false;
};

/// An advisory lock on one byte of a file, which may lie past its end. It belongs to the open
/// File, so it excludes threads as well as processes, and it ends when its holder dies.
///
/// After `deadline`, the caller goes on without it. On a file system without such locks, it is a
/// FolderLock named after `subject`, with ".lock" added.
class ByteLock {
 public:
  ByteLock(const File& file, std::int64_t offset, const std::filesystem::path& subject,
           std::chrono::milliseconds deadline);
  ByteLock(const ByteLock&) = delete;
  ByteLock& operator=(const ByteLock&) = delete;
  ~ByteLock();

 private:
  [[nodiscard]] bool set(short type) const;

  int descriptor_;
  std::int64_t offset_;
  std::optional<FolderLock> substitute_;
};

}  // namespace kiln::cache
