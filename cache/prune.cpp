#include "cache/prune.hpp"

#include <unistd.h>

#include <optional>
#include <utility>

namespace kiln::cache {

// The ledger is left alone: totals that are too high only bring the next scan forward.
Pruned prune(const std::filesystem::path& folder, const PruneRules& rules) {
  const Time now = std::chrono::system_clock::now();
  auto [files, temporaries] = scan(folder);
  Pruned result;
  const auto erase = [&](const std::filesystem::path& path) {
    const auto system_call = path.extension() == ".lock" ? ::rmdir : ::unlink;
    if (rules.is_dry_run || system_call(path.c_str()) == 0 || means_absent(errno)) return true;
    result.faults.emplace_back(IoError("remove", path, errno).what());
    return false;
  };
  const auto remove = [&](const EntryFile& file, std::string reason) {
    std::filesystem::path path = entry_path(folder, file.id);
    if (!erase(path)) return;
    result.removed.push_back({std::move(path), file.bytes, std::move(reason)});
    result.kept = result.kept - Usage{1, file.bytes};
  };

  for (const TemporaryFile& temporary : temporaries) {
    if (temporary.is_left_over(now) && erase(temporary.path)) ++result.left_overs;
  }
  sort_by_last_use(files, now);
  std::vector<const EntryFile*> spared;
  for (const EntryFile& file : files) {
    const std::optional<Listed> listed = inspect(folder, file);
    if (!listed) continue;
    result.kept = result.kept + Usage{1, file.bytes};
    std::string reason = rules.objection(*listed);
    reason.empty() ? spared.push_back(&file) : remove(file, std::move(reason));
  }
  for (const EntryFile* file : spared) {
    if (!result.kept.fits(rules.cap)) remove(*file, "least recently used");
  }
  return result;
}

}  // namespace kiln::cache
