#include "src/runtime/search.hpp"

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

Engine::Search::Search(Engine& engine, const ir::Kernel& kernel,
                       const ir::Specialization& specialization, const cuda::Driver* gpu,
                       int device)
    : engine_(engine),
      kernel_(kernel),
      gpu_(gpu),
      device_(device),
      target_(engine.target_of(gpu != nullptr ? Device::cuda(device) : Device::cpu())),
      specialization_(engine.aim(kernel, specialization, target_)),
      key_(signature::key_of(kernel, specialization_, target_)) {}

std::unique_ptr<Binary> Engine::Search::run() {
  const deploy::Bundles& bundles = engine_.bundles_;
  for (const std::string& warning : bundles.warnings_for(kernel_.name, target_)) {
    engine_.leave_warning(warning);
  }
  if (take(bundles.exact(specialization_, key_, target_)) || take_from_disk() ||
      take_from_remote() || take(bundles.compatible(kernel_, specialization_, key_, target_))) {
    ++engine_.disk_hits_;
  } else if (engine_.options_.compile) {
    compile();
  } else {
    engine_.record(kernel_, specialization_);
    throw CompileError("KILN_COMPILE is never, and " + describe_miss());
  }
  engine_.record(kernel_, specialization_);
  return std::move(binary_);
}

bool Engine::Search::loads(const cache::Entry& entry, int strided_rank) {
  try {
    binary_ = std::make_unique<Binary>(entry, strided_rank, gpu_, device_);
    return true;
  } catch (const Error& error) {
    // Such as a cubin from an NVRTC that is too new for this driver.
    obstacle_ = fmt::format("entry {} does not load: {}", entry.key.id(), error.what());
    return false;
  }
}

bool Engine::Search::take(const std::vector<deploy::Offer>& offers) {
  for (const auto& [bundle, item, target, stand_in] : offers) {
    const cache::Listed listed = bundle->content.inspect(*item);
    if (!listed.entry) {
      obstacle_ =
          fmt::format("entry {} of {} is damaged: {}", listed.id, bundle->name(), listed.problem);
      engine_.leave_warning(fmt::format("{}\n  rebuild it: {}", obstacle_, bundle->command()));
      continue;
    }
    if (!loads(*listed.entry, stand_in.specialization.strided_rank)) {
      engine_.leave_warning(fmt::format("in {}, {}", bundle->name(), obstacle_));
      continue;
    }
    account_ = fmt::format("loaded {}, from {}", describe_entry(key_), bundle->name());
    if (item->key == key_) return true;
    const std::string change = signature::describe(signature::differences(key_, item->key));
    account_ += fmt::format(", where entry {} stands in ({})", listed.id, change);
    if (stand_in.loss > 0 || target.level == 2) {
      engine_.leave_warning(
          fmt::format("{} runs a slower fallback from {} ({})\n  add its own binary: {}",
                      kernel_.name, bundle->name(), change,
                      engine_.bundles_.command_to_add(kernel_, specialization_, target_)));
    }
    return true;
  }
  return false;
}

bool Engine::Search::take_from_disk() {
  account_ = "loaded " + describe_entry(key_);
  const auto accept = [&](const cache::Entry& e) { return loads(e, specialization_.strided_rank); };
  return engine_.store_.find(key_, accept).has_value();
}

bool Engine::Search::take_from_remote() {
  const auto entry = engine_.remote_ ? engine_.remote_->find(key_) : std::nullopt;
  if (!entry || !loads(*entry, specialization_.strided_rank)) return false;
  engine_.store_.get(
      key_, [&](const cache::Entry& e) { return e == *entry; }, [&] { return *entry; });
  account_ = fmt::format("loaded {}, from the remote cache", describe_entry(key_));
  return true;
}

void Engine::Search::compile() {
  const std::string reason = engine_.options_.log ? explain_miss() : "";
  const auto accept = [&](const cache::Entry& e) { return loads(e, specialization_.strided_rank); };
  const cache::Lookup lookup = engine_.store_.get(key_, accept, [&] {
    try {
      return engine_.compile(kernel_, specialization_, target_, gpu_);
    } catch (const CompileError& error) {
      if (engine_.bundles_.all().empty()) throw;
      throw CompileError(
          fmt::format("{}\nIt was needed because {}", error.what(), describe_miss()));
    }
  });
  if (lookup.was_cached) {
    ++engine_.disk_hits_;
    account_ = "loaded " + describe_entry(key_);
    return;
  }
  binary_ = std::make_unique<Binary>(lookup.entry, specialization_.strided_rank, gpu_, device_);
  account_ = fmt::format("compiled {}; {}", describe_entry(key_), reason);
  if (engine_.remote_) engine_.remote_->put(lookup.entry);
  if (engine_.options_.cache_dir.empty()) {
    engine_.leave_warning(
        "there is no cache folder, so every process compiles again; set KILN_CACHE_DIR");
  }
  engine_.count_compile(kernel_, key_);
}

std::string Engine::Search::explain_miss() const {
  if (!obstacle_.empty()) return obstacle_;
  signature::Nearest nearest(key_);
  engine_.for_each_loaded_key([&](const cache::Key& other) { nearest.consider(other); });
  for (const deploy::OpenBundle& bundle : engine_.bundles_.all()) {
    for (const auto& [id, item] : bundle.content.items())
      nearest.consider(item.key, deploy::target_for(item.key, target_).has_value());
  }
  const std::string problem = survey(engine_.store_.options(), key_.id(), nearest);
  if (!problem.empty()) return "its entry is unusable: " + problem;
  if (!nearest.key()) return "no other entry of this kernel was found";
  return fmt::format("the nearest is {} for {}, and it differs in {}",
                     signature::describe_call(*nearest.key()),
                     detail::printable(value_of(nearest.key()->fields, "target")),
                     signature::describe(nearest.differences()));
}

std::string Engine::Search::describe_miss() const {
  return fmt::format("no bundle or cache has {} for {}\n  {}\n  build it: {}",
                     signature::describe_call(key_), target_.name(), explain_miss(),
                     engine_.bundles_.command_to_add(kernel_, specialization_, target_));
}

}  // namespace kiln::runtime
