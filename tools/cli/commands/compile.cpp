#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "codegen/target.hpp"
#include "src/runtime/devices.hpp"
#include "src/runtime/inspect.hpp"
#include "tools/cli/commands/precompile.hpp"
#include "tools/cli/errors.hpp"
#include "tools/cli/grids.hpp"
#include "tools/cli/json.hpp"
#include "tools/cli/member_names.hpp"
#include "tools/cli/placed_call.hpp"
#include "tools/cli/report.hpp"

namespace kiln::cli {
namespace {

using codegen::Target;

PlacedCall place_for(const Call& call, Target target) {
  return PlacedCall::without_data(call, runtime::device_for(target));
}

std::vector<runtime::StageDump> select_stages(const Call& call, Target target,
                                              const std::string& wanted) {
  auto stages =
      runtime::dump_stages(call.kernel, place_for(call, target).arguments(), target.name(), wanted);
  if (wanted == "all") return stages;
  std::vector<std::string> names;
  for (const runtime::StageDump& stage : stages) {
    if (stage.name == wanted) return {stage};
    names.push_back(stage.name);
  }
  throw UsageError(fmt::format("--emit must be {} or all, but got {}{}", fmt::join(names, ", "),
                               quote(wanted), detail::suggestion(wanted, names)));
}

void emit(const Call& call, const std::vector<Target>& targets, const std::string& wanted,
          bool json) {
  Json stages = Json::array();
  for (const Target target : targets) {
    for (const runtime::StageDump& stage : select_stages(call, target, wanted)) {
      stages.push_back({{"target", target.name()}, {"name", stage.name}, {"text", stage.text}});
      if (json) continue;
      if (wanted == "all" || targets.size() > 1) {
        fmt::print("==== {}, {} ====\n", stage.name, target.name());
      }
      fmt::print("{}", printable_lines(stage.text));
    }
  }
  if (json) print_json({{"stages", stages}});
}

void store(const Options& options, const Call& call, const std::vector<Target>& targets,
           bool explain, bool json) {
  std::vector<runtime::Precompiled> entries;
  for (const Target target : targets) {
    std::ranges::move(runtime::precompile(call.kernel, place_for(call, target).arguments(),
                                          target.name(), explain),
                      std::back_inserter(entries));
  }
  Json report{{"entries", Json::array()}};
  std::vector<Row> rows;
  std::vector<std::string> ids;
  for (const auto& [id, target, was_cached, grids] : entries) {
    ids.push_back(id);
    report["entries"].push_back({{"id", id}, {"target", target}, {"cached", was_cached}});
    rows.push_back({id, target, was_cached ? "already cached" : "compiled"});
    if (explain) add_grids_to_json(grids, id, target, report);
  }
  expect_in_cache(options, ids);
  if (json) return print_json(report);
  print_table(rows);
  for (const runtime::Precompiled& entry : entries) print_grids(entry.grids, entry.target);
  if (explain && report["grids"].empty()) fmt::print("\nthere is no grid to explain\n");
}

}  // namespace

std::vector<Target> parse_targets(const std::vector<std::string>& names, const Options& options) {
  if (names.empty()) return {Processor(options, "").target()};
  std::vector<Target> targets;
  for (const std::string& name : names) {
    const Target target = Target::parse(name);
    if (std::ranges::find(targets, target) == targets.end()) targets.push_back(target);
  }
  return targets;
}

int compile_call(const CallRequest& call_request, const CompileRequest& request, bool json) {
  const Options options = options_without_bundles();
  const bool has_lines = !request.manifests.empty() || !request.requests.empty();
  if (call_request.kernel.empty()) {
    if (!has_lines) throw UsageError("kernel is required, or else --manifest; see --help");
    precompile(options, request, "", json);
    return 0;
  }
  const Call call = describe_call(Runtime(options), call_request);
  const std::vector<Target> targets = parse_targets(request.targets, options);
  with_member_names(call, [&] {
    if (has_lines || !request.output.empty()) {
      std::string lines;
      for (const Target target : targets) {
        lines += runtime::manifest_lines(call.kernel, place_for(call, target).arguments(),
                                         target.name());
      }
      precompile(options, request, lines, json);
    } else if (request.stage.empty()) {
      store(options, call, targets, request.explain, json);
    } else {
      emit(call, targets, request.stage, json);
    }
  });
  return 0;
}

}  // namespace kiln::cli
