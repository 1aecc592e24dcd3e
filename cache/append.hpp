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

namespace kiln::cache {

/// Appends those of `lines` that the file lacks, after `heading` if it is new or empty. Any other
/// file must hold `heading`. A lock that stays unchanged for `patience` was left by a dead process,
/// and is broken. Throws Error.
void append_new_lines(const std::filesystem::path& path, std::string_view heading,
                      std::span<const std::string> lines,
                      std::chrono::milliseconds patience = std::chrono::seconds(5));

}  // namespace kiln::cache
