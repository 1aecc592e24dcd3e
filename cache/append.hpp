// Adds lines to a text file that processes on many machines add to at once.
//
// NFS has no atomic append, and a mount may keep fcntl's locks to one machine without saying so.
// But mkdir is atomic everywhere, so the lock is the empty folder FILE.kiln-lock.
#pragma once

#include <chrono>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "cache/lock.hpp"

namespace kiln::cache {

struct Heading {
  /// Starts a new file, and tells its format.
  std::string_view line;
  /// The heading of an earlier format that may be mixed with this one, and the line that such a
  /// file gains. That line holds `line`.
  std::string_view earlier, upgrade;
};

/// Appends those of `lines` that the file lacks, after the heading if it is new or empty. Any other
/// file must hold either heading. A lock that stays unchanged for `patience` is a dead or stopped
/// process's, and is broken. Throws Error.
void append_new_lines(const std::filesystem::path& path, const Heading& heading,
                      std::span<const std::string> lines,
                      std::chrono::milliseconds patience = lock_patience);

}  // namespace kiln::cache
