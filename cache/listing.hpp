// Reads a whole cache folder for the tools that inspect it.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "cache/entry.hpp"
#include "cache/folder.hpp"

namespace kiln::cache {

struct Listed {
  std::string id;
  std::filesystem::path path;
  std::uint64_t bytes = 0;
  std::chrono::system_clock::time_point last_used;
  /// Without fields if it is unknown. A bundle knows even the key of an unusable entry.
  Key key;
  /// Absent exactly when there is a problem.
  std::optional<Entry> entry;
  std::string problem;
  enum class Cause : std::uint8_t { none, damaged, other_version, unreadable } cause = Cause::none;

  /// Sets `entry` to what `read` gives, or `problem` and `cause` to what it throws.
  void take(const std::function<std::optional<Entry>()>& read);
};

/// Gives nothing for an entry that has been removed since the scan.
std::optional<Listed> inspect(const std::filesystem::path& folder, const EntryFile& found);

/// Visits the entries in order of id, holding one in memory at a time. It takes no lock and does
/// not count as a use. A missing folder has no entries; one that cannot be listed throws Error.
void for_each_entry(const std::filesystem::path& folder, const std::function<void(Listed)>& visit);

}  // namespace kiln::cache
