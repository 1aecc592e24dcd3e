// Removes entries on request. Only files with the names that Kiln gives are ever removed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "cache/eviction.hpp"
#include "cache/listing.hpp"

namespace kiln::cache {

struct PruneRules {
  /// Why an entry must go whatever its age, or else nothing.
  std::function<std::string(const Listed&)> objection;
  /// The least recently used of the rest go until they fit.
  Usage cap{std::numeric_limits<std::uint64_t>::max(), std::numeric_limits<std::uint64_t>::max()};
  bool is_dry_run = false;
};

struct Pruned {
  struct Removed {
    std::filesystem::path path;
    std::uint64_t bytes = 0;
    std::string reason;
  };

  std::vector<Removed> removed;
  /// Temporary files of dead writers.
  std::uint64_t left_overs = 0;
  Usage kept;
  /// What could not be removed, and why.
  std::vector<std::string> faults;
};

/// Readers and writers may go on meanwhile. Throws IoError if the folder cannot be listed.
Pruned prune(const std::filesystem::path& folder, const PruneRules& rules);

}  // namespace kiln::cache
