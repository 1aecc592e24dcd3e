// The inspector's commands that change nothing.
#include <elf.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "cache/eviction.hpp"
#include "cache/trust.hpp"
#include "codegen/cpu/image_format.hpp"
#include "ir/scalar.hpp"
#include "src/runtime/deploy/manifest.hpp"
#include "src/runtime/grid_notes.hpp"
#include "src/signature/difference.hpp"
#include "src/signature/key.hpp"
#include "tools/cli/commands/catalog.hpp"
#include "tools/cli/errors.hpp"
#include "tools/cli/file.hpp"
#include "tools/cli/grids.hpp"
#include "tools/cli/report.hpp"

namespace kiln::cli {
namespace {

using cache::Field;
using cache::Listed;

constexpr std::size_t short_id_length = 12;

std::string describe_usage(cache::Usage usage) {
  return format_count(usage.entries, "entry", "entries") + ", " + format_bytes(usage.bytes);
}

std::string one_line(const cache::Key& key) {
  return fmt::format("{}  {}  {}", key.id().substr(0, short_id_length),
                     detail::printable(value_of(key.fields, "target")),
                     signature::describe_call(key));
}

void add_fields(std::vector<Row>& rows, const std::string& title,
                const std::vector<Field>& fields) {
  rows.push_back({title});
  for (const Field& field : fields) {
    if (!runtime::is_grid_note(field)) rows.push_back({"  " + field.name, field.value});
  }
}

struct Line {
  /// The largest and the latest come first.
  std::pair<std::int64_t, std::string> order;
  Row row;
  Json report;
};

Line line_of(const Catalog& catalog, const Listed& listed, std::string_view sort, bool json) {
  const std::string target(value_of(listed.key.fields, "target"));
  std::string call = listed.key.fields.empty() ? "" : signature::describe_call(listed.key);
  if (!listed.entry) call += (call.empty() ? "unusable: " : "; unusable: ") + listed.problem;
  Line line;
  if (sort == "size") line.order.first = -static_cast<std::int64_t>(listed.bytes);
  if (sort == "used") line.order.first = -listed.last_used.time_since_epoch().count();
  if (sort == "call") line.order.second = call + target;
  if (sort == "target") line.order.second = target + ' ' + call;
  if (json) {
    line.report = catalog.to_json(listed);
  } else {
    line.row = {listed.id.substr(0, short_id_length), format_bytes(listed.bytes),
                catalog.last_use(listed), target, call};
  }
  return line;
}

int show_bundle(const Catalog& catalog, bool json) {
  const cache::Bundle& bundle = catalog.bundle()->content;
  if (json) {
    Json report = catalog.heading();
    report["notes"] = fields_to_json(bundle.notes());
    report["manifest"] = bundle.manifest();
    print_json(report);
    return 0;
  }
  // As comments, so that the output is a manifest.
  for (const auto& [name, value] : bundle.notes()) {
    fmt::print("# {}\n", detail::printable(name + ": " + value));
  }
  fmt::print("{}", printable_lines(bundle.manifest()));
  return 0;
}

bool is_cubin_or_image(std::string_view start) {
  constexpr std::size_t machine = offsetof(Elf64_Ehdr, e_machine);
  return codegen::starts_as_image(start) || (start.starts_with(ELFMAG) && start.size() > machine &&
                                             static_cast<unsigned char>(start[machine]) == EM_CUDA);
}

std::string latest_id(const Catalog& catalog) {
  if (catalog.bundle() != nullptr) throw UsageError("name one of the bundle's entries by its id");
  std::vector<cache::EntryFile> files = cache::scan(catalog.path()).entries;
  if (files.empty()) throw Error(fmt::format("{} has no entries", quote(catalog.path().native())));
  cache::sort_by_last_use(files, std::chrono::system_clock::now());
  return files.back().id;
}

/// What keeps this Kiln from running or rebuilding a bundle.
std::vector<std::string> problems_of(const runtime::deploy::OpenBundle& bundle) {
  std::vector<std::string> problems;
  if (std::string why = bundle.why_unusable(); !why.empty()) problems.push_back(std::move(why));
  try {
    runtime::deploy::Manifest().add(bundle.content.manifest(), bundle.path.native(), std::nullopt);
  } catch (const Error& error) {
    problems.push_back(fmt::format("its requests cannot be built again: {}", error.what()));
  }
  return problems;
}

}  // namespace

int list_cache(const CacheRequest& request, bool json) {
  const Catalog catalog(request);
  std::vector<Line> lines;
  cache::Usage usage;
  catalog.for_each([&](const Listed& listed) {
    usage = usage + cache::Usage{1, listed.bytes};
    lines.push_back(line_of(catalog, listed, request.sort, json));
  });
  std::vector<Line*> sorted;
  for (Line& line : lines) sorted.push_back(&line);
  // Equals stay in order of id.
  std::sort(sorted.begin(), sorted.end(),
            [](Line* a, Line* b) { return std::tie(a->order, a) < std::tie(b->order, b); });
  if (request.reverse) std::reverse(sorted.begin(), sorted.end());

  if (json) {
    Json report = catalog.heading();
    Json& entries = report["entries"] = Json::array();
    for (Line* line : sorted) entries.push_back(std::move(line->report));
    print_json(report);
    return 0;
  }
  std::vector<Row> rows{{"id", "size", "last used", "target", "call"}};
  for (Line* line : sorted) rows.push_back(std::move(line->row));
  if (!lines.empty()) print_table(rows);
  fmt::print("{}, in {}\n", describe_usage(usage), detail::printable(catalog.path().native()));
  return 0;
}

int show_cache_entry(const CacheRequest& request, bool json) {
  const Catalog catalog(request);
  if (!request.id) {
    if (catalog.bundle() != nullptr && request.extract.empty()) return show_bundle(catalog, json);
    throw UsageError("id is required; see 'kiln cache ls'");
  }
  const Listed listed = catalog.find(*request.id);
  const cache::Entry& entry = listed.entry.value();
  const std::filesystem::path& origin = catalog.bundle() != nullptr ? catalog.path() : listed.path;
  if (!request.extract.empty()) {
    replace_file(
        destination_of("--extract", request.extract, "a cubin or a CPU image", is_cubin_or_image),
        entry.binary);
  }
  const runtime::NotedGrids noted(entry.notes);
  const std::string_view target = value_of(entry.key.fields, "target");
  if (json) {
    Json report = catalog.to_json(listed);
    add_grids_to_json(noted.grids(), listed.id, target, report);
    report["source"] = entry.source;
    print_json(report);
    return 0;
  }
  std::vector<Row> rows{{"id", listed.id},
                        {"path", origin},
                        {"size", fmt::format("{}, with a binary of {}", format_bytes(listed.bytes),
                                             format_bytes(entry.binary.size()))},
                        {"last used", catalog.last_use(listed)}};
  add_fields(rows, "key", entry.key.fields);
  add_fields(rows, "notes", entry.notes);
  if (!request.extract.empty()) rows.push_back({"wrote", request.extract});
  print_table(rows);
  print_grids(noted.grids(), target);
  if (request.extract.empty()) fmt::print("source\n{}", printable_lines(entry.source, "  "));
  return 0;
}

int sum_up_cache(const CacheRequest& request, bool json) {
  const Catalog catalog(request);
  cache::Usage total;
  std::uint64_t unusable = 0;
  double compile_ms = 0;
  std::map<std::string, std::map<std::string, cache::Usage>> groups{
      {"kernel", {}}, {"target", {}}, {"toolchain", {}}, {"build", {}}};
  catalog.for_each([&](const Listed& listed) {
    const cache::Usage one{1, listed.bytes};
    total = total + one;
    unusable += listed.entry ? 0 : 1;
    if (!listed.entry) return;
    const auto count = [&](const char* group, std::string_view name) {
      cache::Usage& usage = groups[group][std::string(name.empty() ? "none" : name)];
      usage = usage + one;
    };
    const std::string_view compiler = value_of(listed.key.fields, "compiler");
    count("kernel", value_of(listed.key.fields, "kernel"));
    count("target", value_of(listed.key.fields, "target"));
    count("toolchain", value_of(listed.entry->notes, "toolchain"));
    count("build", compiler == signature::compiler_digest() ? "this one" : compiler.substr(0, 8));
    compile_ms += ir::parse_double(value_of(listed.entry->notes, "compile_ms")).value_or(0);
  });

  Json report = catalog.heading();
  report.update({{"entries", total.entries}, {"bytes", total.bytes}, {"unusable", unusable}});
  std::vector<Row> rows{{report.begin().key(), catalog.path()},
                        {"holds", fmt::format("{}, {} unusable", describe_usage(total), unusable)}};
  if (catalog.bundle() == nullptr) {
    const Options options = Options::from_environment();
    report.update({{"max_entries", options.cache_max_entries},
                   {"max_bytes", options.cache_max_size},
                   {"compile_seconds", compile_ms / 1000}});
    rows.push_back({"limits", describe_usage({options.cache_max_entries, options.cache_max_size})});
    rows.push_back({"compile time", format_time(std::chrono::duration<double>(compile_ms / 1000))});
  }
  for (const auto& [group, members] : groups) {
    Json& part = report["by_" + group] = Json::object();
    if (!members.empty()) rows.push_back({"by " + group});
    for (const auto& [name, usage] : members) {
      part[name] = {{"entries", usage.entries}, {"bytes", usage.bytes}};
      rows.push_back({"  " + name, describe_usage(usage)});
    }
  }
  json ? print_json(report) : print_table(rows);
  return 0;
}

int explain_cache_entry(const CacheRequest& request, bool json) {
  const Catalog catalog(request);
  const cache::Key key = catalog.find(request.id ? *request.id : latest_id(catalog)).key;
  signature::Nearest nearest(key);
  if (!request.other_id)
    catalog.for_each([&](const Listed& other) { nearest.consider(other.key); });
  const std::optional<cache::Key> other =
      request.other_id ? catalog.find(*request.other_id).key : nearest.key();
  const auto all =
      other ? signature::differences(*other, key) : std::vector<signature::Difference>();
  if (json) {
    Json list = Json::array();
    for (const auto& [name, from, to] : all)
      list.push_back({{"field", name}, {"from", from}, {"to", to}});
    print_json(
        {{"id", key.id()}, {"nearest", other ? Json(other->id()) : Json()}, {"differences", list}});
    return 0;
  }
  fmt::print("entry    {}\n", one_line(key));
  fmt::print("nearest  {}\n", other ? one_line(*other) : "none: it is this kernel's only entry");
  for (const signature::Difference& difference : all)
    fmt::print("  {}\n", signature::describe({difference}));
  return 0;
}

int verify_cache(const CacheRequest& request, bool json) {
  const Catalog catalog(request);
  std::uint64_t checked = 0;
  Json unusable = Json::array();
  std::vector<Row> rows;
  const bool needs_trust = catalog.bundle() == nullptr && !Options::from_environment().cache_shared;
  catalog.for_each([&](Listed listed) {
    ++checked;
    if (listed.entry && needs_trust) listed.problem = cache::who_else_writes(listed.path);
    if (listed.problem.empty()) return;
    listed.entry.reset();
    unusable.push_back(catalog.to_json(listed));
    rows.push_back({listed.id, listed.problem});
  });
  std::vector<std::string> problems;
  if (catalog.bundle() != nullptr) problems = problems_of(*catalog.bundle());
  if (std::string why = needs_trust ? cache::why_untrusted(catalog.path()) : ""; !why.empty())
    problems.push_back(std::move(why));
  if (json) {
    Json report = catalog.heading();
    report.update({{"checked", checked}, {"unusable", unusable}, {"problems", problems}});
    print_json(report);
  } else {
    print_table(rows);
    fmt::print("{} checked, {} unusable\n", format_count(checked, "entry", "entries"), rows.size());
    for (const std::string& problem : problems) fmt::print("{}", printable_lines(problem));
  }
  return rows.empty() && problems.empty() ? 0 : exit_failure;
}

}  // namespace kiln::cli
