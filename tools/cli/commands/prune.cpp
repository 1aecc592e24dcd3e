// `cache prune` and `cache clear`.
#include "cache/prune.hpp"

#include <fmt/format.h>

#include "src/runtime/options.hpp"
#include "src/signature/spelling.hpp"
#include "tools/cli/commands/catalog.hpp"
#include "tools/cli/errors.hpp"
#include "tools/cli/report.hpp"

namespace kiln::cli {
namespace {

std::chrono::duration<double> read_age(std::string_view text) {
  for (const auto& [unit, seconds] :
       {std::pair{'s', 1}, {'m', 60}, {'h', 3600}, {'d', 86'400}, {'w', 604'800}}) {
    const auto count = signature::read_number<double>(text.substr(0, text.size() - 1));
    if (text.ends_with(unit) && count >= 0) return std::chrono::duration<double>(*count * seconds);
  }
  throw UsageError("--older-than must be a time such as 30d, 12h, 5m or 2w, but is " + quote(text));
}

cache::Usage read_cap(const CacheRequest& request) {
  const Options options = Options::from_environment();
  const auto bytes =
      request.max_size.empty() ? options.cache_max_size : runtime::read_size(request.max_size);
  if (!bytes)
    throw UsageError("--max-size must be a size such as 500M or 2G, but is " +
                     quote(request.max_size));
  const auto entries = request.max_entries.empty()
                           ? options.cache_max_entries
                           : signature::read_number<std::uint64_t>(request.max_entries);
  if (!entries)
    throw UsageError("--max-entries must be a whole number, but is " + quote(request.max_entries));
  return {*entries, *bytes};
}

int remove_entries(const CacheRequest& request, cache::PruneRules rules, bool json) {
  const Catalog catalog(request);
  if (catalog.bundle() != nullptr) {
    throw UsageError(
        "a bundle is read-only; to make a smaller one, save what 'kiln cache show --bundle' prints "
        "as kept.manifest, delete lines from it, and run\n  " +
        catalog.bundle()->command({}, nullptr, "kept.manifest"));
  }
  rules.is_dry_run = request.is_dry_run;
  const cache::Pruned pruned = cache::prune(catalog.path(), rules);
  std::uint64_t bytes = 0;
  Json removed = Json::array();
  std::vector<Row> rows;
  for (const auto& [path, size, reason] : pruned.removed) {
    bytes += size;
    if (json)
      removed.push_back({{"id", path.stem().native()}, {"bytes", size}, {"reason", reason}});
    if (!json && rules.is_dry_run) rows.push_back({path.stem(), format_bytes(size), reason});
  }
  if (json) {
    Json report = catalog.heading();
    report.update({{"dry_run", rules.is_dry_run},
                   {"removed", std::move(removed)},
                   {"temporary_files", pruned.left_overs},
                   {"kept", {{"entries", pruned.kept.entries}, {"bytes", pruned.kept.bytes}}}});
    print_json(report);
  } else {
    print_table(rows);
    fmt::print(
        "{} {} ({}) and {}, keeping {} ({})\n", rules.is_dry_run ? "would remove" : "removed",
        format_count(pruned.removed.size(), "entry", "entries"), format_bytes(bytes),
        format_count(pruned.left_overs, "temporary file", "temporary files"),
        format_count(pruned.kept.entries, "entry", "entries"), format_bytes(pruned.kept.bytes));
  }
  if (pruned.faults.empty()) return 0;
  throw Error(fmt::format("{} could not be removed, such as: {}",
                          format_count(pruned.faults.size(), "file", "files"), pruned.faults[0]));
}

}  // namespace

int prune_cache(const CacheRequest& request, bool json) {
  const bool has_age = !request.older_than.empty();
  const auto age = has_age ? read_age(request.older_than) : std::chrono::duration<double>();
  const bool has_filter =
      request.other_builds ||
      !(request.kernel + request.target + request.toolchain + request.match).empty();
  if (has_filter && !(request.max_size + request.max_entries).empty()) {
    throw UsageError(
        "a filter names what to remove, and a limit is for the whole folder; prune with one, and "
        "then with the other");
  }
  const auto now = std::chrono::system_clock::now();
  const auto objection = [&](const cache::Listed& listed) -> std::string {
    if (listed.cause == cache::Listed::Cause::damaged) return "damaged: " + listed.problem;
    if (!(has_filter || has_age) || !is_selected(request, listed)) return {};
    if (!has_age) return "selected";
    return now - listed.last_used > age ? "not used for " + request.older_than : "";
  };
  return remove_entries(request, {objection, read_cap(request)}, json);
}

int clear_cache(const CacheRequest& request, bool json) {
  return remove_entries(request, {[](const cache::Listed&) { return "cleared"; }}, json);
}

}  // namespace kiln::cli
