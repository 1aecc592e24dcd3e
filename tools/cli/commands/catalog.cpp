#include "tools/cli/commands/catalog.hpp"

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <fnmatch.h>

#include "cache/encoding.hpp"
#include "src/runtime/grid_notes.hpp"
#include "src/signature/difference.hpp"
#include "src/signature/key.hpp"
#include "tools/cli/errors.hpp"

namespace kiln::cli {
namespace {

/// Whether `text` fits a shell pattern. Everything fits an empty one.
bool fits_pattern(const std::string& pattern, std::string_view text) {
  return pattern.empty() || fnmatch(pattern.c_str(), std::string(text).c_str(), FNM_CASEFOLD) == 0;
}

/// Also takes the names that `compile --target` does.
bool fits_target(const std::string& pattern, std::string_view target) {
  if (pattern == "cpu") return target == codegen::Target::host_cpu().name();
  return fits_pattern(pattern, target) || pattern + "a" == target;
}

}  // namespace

Catalog::Catalog(const CacheRequest& request) : request_(request), path_(request.bundle) {
  if (path_.empty()) {
    path_ = Options::from_environment().cache_dir;
    if (path_.empty()) throw Error("there is no cache folder; set KILN_CACHE_DIR");
    return;
  }
  try {
    bundle_.emplace(runtime::deploy::OpenBundle{cache::Bundle::read(path_), path_});
    bundle_->lower_as = value_of(bundle_->content.notes(), "lowered as");
  } catch (const cache::FormatError& error) {
    throw Error(fmt::format("the bundle {} is unusable: {}", quote(path_.native()), error.what()));
  }
}

void Catalog::for_each(const std::function<void(cache::Listed)>& visit) const {
  const auto filter = [&](cache::Listed listed) {
    if (is_selected(request_, listed)) visit(std::move(listed));
  };
  if (!bundle_) return cache::for_each_entry(path_, filter);
  for (const auto& [id, item] : bundle_->content.items()) filter(bundle_->content.inspect(item));
}

cache::Listed Catalog::find(const std::string& prefix) const {
  std::optional<cache::Listed> found;
  std::uint64_t matches = 0;
  const auto is_first_match = [&](const std::string& id) {
    return id.starts_with(prefix) && ++matches == 1;
  };
  if (bundle_) {
    for (const auto& [id, item] : bundle_->content.items()) {
      if (is_first_match(id)) found = bundle_->content.inspect(item);
    }
  } else {
    for (const cache::EntryFile& file : cache::scan(path_).entries) {
      if (is_first_match(file.id)) found = cache::inspect(path_, file);
    }
  }
  if (matches > 1 || !found) {
    throw Error(fmt::format("{} entries of {} have an id that starts with {}; see 'kiln cache ls'",
                            found ? std::to_string(matches) : "no", quote(path_.native()),
                            quote(prefix)));
  }
  if (!found->entry)
    throw Error(fmt::format("entry {} is unusable: {}", found->id, found->problem));
  return *found;
}

Json Catalog::heading() const { return {{bundle_ ? "bundle" : "folder", path_.native()}}; }

Json Catalog::to_json(const cache::Listed& listed) const {
  return {{"id", listed.id},
          {"path", (bundle_ ? path_ : listed.path).native()},
          {"bytes", listed.bytes},
          {"last_used", bundle_ ? Json() : Json(last_use(listed))},
          {"key", listed.key.fields.empty() ? Json() : fields_to_json(listed.key.fields)},
          {"notes", listed.entry ? fields_to_json(listed.entry->notes) : Json()},
          {"problem", listed.entry ? Json() : Json(listed.problem)}};
}

std::string Catalog::last_use(const cache::Listed& listed) const {
  if (bundle_) return "-";
  return fmt::format("{:%FT%TZ}",
                     fmt::gmtime(std::chrono::system_clock::to_time_t(listed.last_used)));
}

Json fields_to_json(const std::vector<cache::Field>& fields) {
  Json object = Json::object();
  for (const cache::Field& field : fields) {
    if (!runtime::is_grid_note(field)) object[field.name] = field.value;
  }
  return object;
}

bool is_selected(const CacheRequest& request, const cache::Listed& listed) {
  const std::vector<cache::Field>& key = listed.key.fields;
  const std::string_view target = value_of(key, "target");
  const bool is_of_other_build = listed.entry
                                     ? value_of(key, "compiler") != signature::compiler_digest()
                                     : listed.cause == cache::Listed::Cause::other_version;
  return fits_pattern(request.kernel, value_of(key, "kernel")) &&
         fits_target(request.target, target) &&
         fits_pattern(request.toolchain + "*",
                      listed.entry ? value_of(listed.entry->notes, "toolchain") : "") &&
         (request.match.empty() ||
          signature::describe_call(listed.key).find(request.match) != std::string::npos) &&
         (!request.other_builds || is_of_other_build);
}

}  // namespace kiln::cli
