// The one file through which the writers of a folder cooperate. Readers never open it.
//
// It holds the folder's totals, so that a writer need not scan. In the terms of encoding.hpp:
//
//   "kiln-sum"   8 bytes
//   number       entries
//   number       bytes
//   seal
//
// Any other content means that the totals are unknown, and a scan restores them. They may be too
// high, as after a crash or a removal by hand; that only brings the next scan forward.
//
// Locks are taken on its bytes where the file system allows, so that a process that dies leaves
// none. Byte 0 guards the totals. The key with the id ID has byte 1 + the value of ID's first 7
// hexadecimal digits. The holders' pulses (lock.hpp) lie from byte 2^32 on.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string_view>

#include "cache/eviction.hpp"
#include "cache/file.hpp"
#include "cache/lock.hpp"

namespace kiln::cache {

/// One writer's handle on the ledger. Its locks exclude those of every other handle.
class Ledger {
 public:
  /// Creates the folder and the file if they are missing.
  explicit Ledger(const std::filesystem::path& folder);

  [[nodiscard]] ByteLock lock_key(std::string_view id, std::chrono::milliseconds deadline) const;
  [[nodiscard]] ByteLock lock_totals(std::chrono::milliseconds deadline) const;

  /// Lets every user write the file. The folder's mode decides who can reach it.
  void share() const;

  /// Totals expire with each hour of the clock, so that a folder in use is swept now and then.
  [[nodiscard]] std::optional<Usage> totals(Time now) const;
  void set_totals(Usage usage) const;

 private:
  std::filesystem::path folder_;
  File file_;
};

}  // namespace kiln::cache
