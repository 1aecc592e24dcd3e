#include "src/runtime/miss.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cache/eviction.hpp"
#include "cache/trust.hpp"
#include "kiln/detail/text.hpp"
#include "src/signature/difference.hpp"
#include "src/signature/key.hpp"

namespace kiln::runtime {
namespace {

/// Why a whole entry was passed over, if it is for want of trust.
std::string distrust_of(const std::filesystem::path& entry) {
  const std::string of_folder = cache::who_else_writes(entry.parent_path());
  return of_folder.empty() ? cache::who_else_writes(entry) : of_folder;
}

/// Shows `nearest` the folder's latest entries, so that a large folder does not make a miss slow.
/// Returns what is wrong with the entry `id`, if it is among them.
std::string survey(const cache::StoreOptions& store, std::string_view id,
                   signature::Nearest& nearest) {
  constexpr std::size_t most = 2000;
  const std::filesystem::path& folder = store.folder;
  std::string problem;
  std::vector<cache::EntryFile> files;
  try {
    if (!folder.empty()) files = cache::scan(folder).entries;
  } catch (const cache::IoError& error) {
    return error.what();
  }
  cache::sort_by_last_use(files, std::chrono::system_clock::now());
  std::ranges::reverse(files);
  for (const cache::EntryFile& file : std::span(files).first(std::min(files.size(), most))) {
    const std::optional<cache::Listed> listed = cache::inspect(folder, file);
    if (listed && listed->entry) nearest.consider(listed->entry->key);
    if (!listed || listed->id != id) continue;
    problem = listed->entry && !store.is_shared ? distrust_of(listed->path) : listed->problem;
  }
  return problem;
}

}  // namespace

std::string explain_miss(Engine& engine, const cache::Key& key, const codegen::Target& target) {
  signature::Nearest nearest(key);
  engine.binaries.for_each_key([&](const cache::Key& other) { nearest.consider(other); });
  for (const deploy::OpenBundle& bundle : engine.caches.bundles.all()) {
    for (const auto& [id, item] : bundle.content.items())
      nearest.consider(item.key, deploy::target_for(item.key, target).has_value());
  }
  const std::string problem = survey(engine.caches.folder.options(), key.id(), nearest);
  if (!problem.empty()) return "its entry is unusable: " + problem;
  if (!nearest.key()) return "no other entry of this kernel was found";
  return fmt::format("the nearest is {} for {}, and it differs in {}",
                     signature::describe_call(*nearest.key()),
                     detail::printable(value_of(nearest.key()->fields, "target")),
                     signature::describe(nearest.differences()));
}

}  // namespace kiln::runtime
