// Where a cache lives, and which files in it are Kiln's:
//
//   ID.kiln-entry              one entry (entry.hpp)
//   ID.kiln-entry.RANDOM.tmp   an entry that is being written
//   kiln-ledger                the folder's totals, and its locks (ledger.hpp)
//   ID.kiln-entry.lock, kiln-ledger.lock
//                              an empty folder, where the file system has no locks (lock.hpp)
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::cache {

/// $XDG_CACHE_HOME/kiln, or else $HOME/.cache/kiln, or else an empty path.
std::filesystem::path default_folder();

/// Creates whatever is missing of `folder` and its parents, for the owner alone.
void create_folder(const std::filesystem::path& folder);

std::filesystem::path entry_path(const std::filesystem::path& folder, std::string_view id);
std::filesystem::path ledger_path(const std::filesystem::path& folder);

struct EntryFile {
  std::string id;
  std::uint64_t bytes = 0;
  std::chrono::system_clock::time_point last_used;
};

/// An entry that is being written, or a key's lock.
struct TemporaryFile {
  std::filesystem::path path;
  std::chrono::system_clock::time_point written;

  /// Whether its writer must have died, since no write takes an hour.
  [[nodiscard]] bool is_left_over(std::chrono::system_clock::time_point now) const {
    return std::chrono::abs(now - written) > std::chrono::hours(1);
  }
};

struct Contents {
  std::vector<EntryFile> entries;
  std::vector<TemporaryFile> temporaries;
};

/// What has the names and types that Kiln gives, in no order. A missing folder has nothing.
Contents scan(const std::filesystem::path& folder);

}  // namespace kiln::cache
