#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "cache/file.hpp"
#include "cache/folder.hpp"

namespace kiln::cache {

struct Usage {
  std::uint64_t entries = 0;
  std::uint64_t bytes = 0;

  [[nodiscard]] bool fits(Usage cap) const { return entries <= cap.entries && bytes <= cap.bytes; }

  Usage operator+(Usage other) const { return {entries + other.entries, bytes + other.bytes}; }
  Usage operator-(Usage other) const { return {entries - other.entries, bytes - other.bytes}; }
};

/// The least recently used first. A time that lies well past `now` came from a wrong clock, and
/// counts as the oldest: it would otherwise keep its entry until then.
void sort_by_last_use(std::vector<EntryFile>& files, Time now);

/// Scans `folder`, removes what dead writers left, and returns its usage with `incoming` added. If
/// that passes `cap`, it first removes the least recently used entries until a tenth of the cap is
/// free, so that the cost of the scan is shared by many later entries. Throws IoError if it cannot
/// get under the cap.
Usage make_room(const std::filesystem::path& folder, Usage incoming, Usage cap, Time now);

}  // namespace kiln::cache
