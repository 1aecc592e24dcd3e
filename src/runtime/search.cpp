#include "src/runtime/search.hpp"

#include <fmt/format.h>

#include "src/runtime/critical_section.hpp"
#include "src/runtime/miss.hpp"
#include "src/runtime/warnings.hpp"
#include "src/signature/difference.hpp"
#include "src/signature/key.hpp"

namespace kiln::runtime {
namespace {

/// "lion(p: f32[*], ...) for sm_90a, entry ID"
std::string describe_entry(const cache::Key& key) {
  std::vector<std::string> arguments;
  for (const auto& [name, value] : key.fields) {
    if (!name.starts_with(signature::argument_prefix)) continue;
    arguments.push_back(
        fmt::format("{}: {}", name.substr(signature::argument_prefix.size()), value));
  }
  return fmt::format("{}({}) for {}, entry {}", value_of(key.fields, "kernel"),
                     fmt::join(arguments, ", "), value_of(key.fields, "target"), key.id());
}

class Search {
 public:
  Search(Engine& engine, const ir::Kernel& kernel, const ir::Specialization& specialization,
         const OpenDevice& device)
      : engine_(engine),
        caches_(engine.caches),
        device_(device),
        wanted_(engine.compiler.aim(kernel, specialization, device.describe().target)),
        key_(wanted_.key()) {}

  [[nodiscard]] const cache::Key& key() const { return key_; }
  /// What `run` did, for the log.
  [[nodiscard]] const std::string& account() const { return account_; }

  /// Says nothing, but leaves warnings.
  std::unique_ptr<Binary> run() {
    const auto& [kernel, specialization, target] = wanted_;
    for (const std::string& warning : caches_.bundles.warnings_for(kernel.name, target))
      engine_.messages.leave_warning(warning);
    if (take(caches_.bundles.exact(specialization, key_, target)) || take_from_disk() ||
        take_from_remote() ||
        take(caches_.bundles.compatible(kernel, specialization, key_, target))) {
      ++caches_.hits;
    } else if (engine_.options.compile) {
      compile();
    } else {
      engine_.recorder.record(kernel, specialization);
      throw CompileError("KILN_COMPILE is never, and " + describe_miss());
    }
    engine_.recorder.record(kernel, specialization);
    return std::move(binary_);
  }

 private:
  void load(const cache::Entry& entry, const Compilation& compilation) {
    binary_ = std::make_unique<Binary>(entry, compilation.specialization.strided_rank, device_,
                                       warnings_in(entry, compilation));
  }

  bool loads(const cache::Entry& entry, const Compilation& compilation) {
    try {
      load(entry, compilation);
      return true;
    } catch (const Error& error) {
      // Such as a cubin from an NVRTC that is too new for this driver.
      obstacle_ = fmt::format("entry {} does not load: {}", entry.key.id(), error.what());
      return false;
    }
  }

  [[nodiscard]] Compilation compilation_of(const deploy::Offer& offer) const {
    ir::Specialization specialization = offer.stand_in.specialization;
    // An earlier GPU's binary was lowered for that GPU, unless KILN_LOWER_AS chose for both.
    if (specialization.sm == wanted_.target.sm() && specialization.sm != offer.target.sm()) {
      specialization.sm = offer.target.sm();
      specialization.has_wgmma = offer.target.features().has_wgmma;
      specialization.shared_bytes = static_cast<int>(offer.target.max_shared_memory());
    }
    return {wanted_.kernel, std::move(specialization), offer.target};
  }

  bool take(const std::vector<deploy::Offer>& offers) {
    Messages& messages = engine_.messages;
    for (const deploy::Offer& offer : offers) {
      const auto& [bundle, item, target, stand_in] = offer;
      const cache::Listed listed = bundle->content.inspect(*item);
      if (!listed.entry) {
        obstacle_ =
            fmt::format("entry {} of {} is damaged: {}", listed.id, bundle->name(), listed.problem);
        messages.leave_warning(fmt::format("{}\n  rebuild it: {}", obstacle_, bundle->command()));
        continue;
      }
      if (!loads(*listed.entry, compilation_of(offer))) {
        messages.leave_warning(fmt::format("in {}, {}", bundle->name(), obstacle_));
        continue;
      }
      account_ = fmt::format("loaded {}, from {}", describe_entry(key_), bundle->name());
      if (item->key == key_) return true;
      const std::string change = signature::describe(signature::differences(key_, item->key));
      account_ += fmt::format(", where entry {} stands in ({})", listed.id, change);
      if (stand_in.loss > 0 || target == codegen::Target::baseline_cpu()) {
        messages.leave_warning(
            fmt::format("{} runs a slower fallback from {} ({})\n  add its own binary: {}",
                        wanted_.kernel.name, bundle->name(), change, command_to_add()));
      }
      return true;
    }
    return false;
  }

  bool take_from_disk() {
    account_ = "loaded " + describe_entry(key_);
    const auto accept = [&](const cache::Entry& entry) { return loads(entry, wanted_); };
    return caches_.folder.find(key_, accept).has_value();
  }

  bool take_from_remote() {
    const auto entry = caches_.remote ? caches_.remote->find(key_) : std::nullopt;
    if (!entry || !loads(*entry, wanted_)) return false;
    caches_.folder.get(
        key_, [&](const cache::Entry& e) { return e == *entry; }, [&] { return *entry; });
    account_ = fmt::format("loaded {}, from the remote cache", describe_entry(key_));
    return true;
  }

  void compile() {
    const std::string reason = engine_.options.log ? reason_for_miss() : "";
    const auto accept = [&](const cache::Entry& entry) { return loads(entry, wanted_); };
    const cache::Lookup lookup = caches_.folder.get(key_, accept, [&] {
      try {
        return engine_.compiler.compile(wanted_, device_.describe().driver_version);
      } catch (const CompileError& error) {
        if (caches_.bundles.all().empty()) throw;
        throw CompileError(
            fmt::format("{}\nIt was needed because {}", error.what(), describe_miss()));
      }
    });
    if (lookup.was_cached) {
      ++caches_.hits;
      account_ = "loaded " + describe_entry(key_);
      return;
    }
    load(lookup.entry, wanted_);
    account_ = fmt::format("compiled {}; {}", describe_entry(key_), reason);
    if (caches_.remote) caches_.remote->put(lookup.entry);
    if (engine_.options.cache_dir.empty()) {
      engine_.messages.leave_warning(
          "there is no cache folder, so every process compiles again; set KILN_CACHE_DIR");
    }
    engine_.messages.leave_warning(engine_.recompiles.count(wanted_.kernel, key_));
  }

  [[nodiscard]] std::string reason_for_miss() const {
    return obstacle_.empty() ? explain_miss(engine_, key_, wanted_.target) : obstacle_;
  }

  [[nodiscard]] std::string command_to_add() const {
    return caches_.bundles.command_to_add(wanted_.kernel, wanted_.specialization, wanted_.target);
  }

  [[nodiscard]] std::string describe_miss() const {
    return fmt::format("no bundle or cache has {} for {}\n  {}\n  build it: {}",
                       signature::describe_call(key_), wanted_.target.name(), reason_for_miss(),
                       command_to_add());
  }

  Engine& engine_;
  Caches& caches_;
  const OpenDevice& device_;
  Compilation wanted_;
  cache::Key key_;

  std::unique_ptr<Binary> binary_;
  /// Why the last entry that was offered did not load.
  std::string obstacle_;
  std::string account_;
};

const Binary& search_once(Engine& engine, const ir::Kernel& kernel,
                          const ir::Specialization& specialization, const OpenDevice& device) {
  const Binary* found = nullptr;
  std::string account;
  try {
    const CriticalSection section;
    Search search(engine, kernel, specialization, device);
    found = &engine.binaries.get(search.key(), [&] { return search.run(); });
    account = search.account();
  } catch (const Error&) {
    engine.messages.say_warnings();
    throw;
  }
  engine.messages.say_warnings();
  if (engine.options.log && !account.empty()) engine.messages.say("kiln: " + account);
  return *found;
}

}  // namespace

const Binary& find_binary(Engine& engine, const ir::Kernel& kernel,
                          const ir::Specialization& specialization, const OpenDevice& device) {
  const Binary& best = search_once(engine, kernel, specialization, device);
  const std::optional<std::string> refusal = device.request_features(best.plan());
  if (!refusal) return best;
  engine.messages.warn_once(*refusal);
  // The refusal has lowered the device's target, and so changed the key.
  return search_once(engine, kernel, specialization, device);
}

cache::Lookup cache_binary(Engine& engine, const Compilation& compilation) {
  if (engine.options.cache_dir.empty())
    throw Error("there is no cache folder to fill; set KILN_CACHE_DIR");
  cache::StoreOptions silent = engine.caches.folder.options();
  silent.warn = [](std::string_view /*fault*/) {};
  cache::Lookup lookup = cache::Store(silent).get(
      compilation.key(), [](const cache::Entry&) { return true; },
      [&] { return engine.compiler.compile(compilation); });
  if (!lookup.fault.empty()) throw Error(lookup.fault);
  if (lookup.was_cached) ++engine.caches.hits;
  if (engine.caches.remote) engine.caches.remote->put(lookup.entry);
  engine.messages.say_warnings();
  if (engine.options.log) {
    engine.messages.say(fmt::format("kiln: {} {}", lookup.was_cached ? "loaded" : "compiled",
                                    describe_entry(lookup.entry.key)));
  }
  return lookup;
}

}  // namespace kiln::runtime
