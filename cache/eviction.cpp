#include "cache/eviction.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

namespace kiln::cache {

void sort_by_last_use(std::vector<EntryFile>& files, Time now) {
  const auto credible = [&](const EntryFile& file) {
    return file.last_used - now > std::chrono::hours(1) ? Time() : file.last_used;
  };
  std::sort(files.begin(), files.end(),
            [&](const EntryFile& a, const EntryFile& b) { return credible(a) < credible(b); });
}

Usage make_room(const std::filesystem::path& folder, Usage incoming, Usage cap, Time now) {
  auto [files, temporaries] = scan(folder);
  for (const TemporaryFile& temporary : temporaries) {
    if (temporary.is_left_over(now)) std::remove(temporary.path.c_str());
  }
  Usage usage = incoming;
  for (const EntryFile& file : files) usage = usage + Usage{1, file.bytes};
  if (usage.fits(cap)) return usage;

  sort_by_last_use(files, now);
  const Usage goal = cap - Usage{cap.entries / 10, cap.bytes / 10};
  int obstacle = ENOSPC;
  for (const EntryFile& file : files) {
    if (usage.fits(goal)) break;
    const std::filesystem::path path = entry_path(folder, file.id);
    if (::unlink(path.c_str()) == 0 || means_absent(errno)) {
      usage = usage - Usage{1, file.bytes};
    } else {
      obstacle = errno;
    }
  }
  if (!usage.fits(cap)) throw IoError("remove old entries from", folder, obstacle);
  return usage;
}

}  // namespace kiln::cache
