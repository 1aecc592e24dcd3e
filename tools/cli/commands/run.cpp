// `run` and `bench`, which get as far as the first launch in the same way.
#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "tools/cli/commands.hpp"
#include "tools/cli/comparison.hpp"
#include "tools/cli/errors.hpp"
#include "tools/cli/json.hpp"
#include "tools/cli/measure.hpp"
#include "tools/cli/member_names.hpp"
#include "tools/cli/output_files.hpp"
#include "tools/cli/report.hpp"

namespace kiln::cli {
namespace {

/// The same facts for people and for programs.
struct Report {
  std::vector<Row> rows;
  Json fields;

  void print(bool json) const { json ? print_json(fields) : print_table(rows); }
};

std::string describe_size(const Operand& operand) {
  std::uint64_t elements = 0;
  for (const Member& member : operand.members) {
    elements += static_cast<std::uint64_t>(member.tensor().size());
  }
  return fmt::format("{} has {} in {}", operand.parameter.name,
                     format_count(elements, "element", "elements"),
                     format_count(operand.members.size(), "tensor", "tensors"));
}

std::string describe_origin(const Stats& stats, Seconds time) {
  if (stats.compiles > 0) return "compiled in " + format_time(time);
  if (stats.disk_hits > 0) return "disk hit in " + format_time(time);
  return "none needed";
}

/// Loads or compiles the call's binaries, and starts the report with how that went.
Report prepare(const Runtime& runtime, const Call& call, const PlacedCall& placed,
               const Processor& processor) {
  const Seconds time = wall_time([&] { call.kernel.prepare(placed.arguments()); });
  const Stats stats = runtime.stats();
  std::string kernel(call.kernel.name());
  const auto first = std::ranges::find_if(call.operands, [](const Operand& operand) {
    return operand.parameter.is_tensor && !operand.members.empty();
  });
  if (first != call.operands.end()) kernel += "; " + describe_size(*first);
  return {.rows = {{"kernel", kernel},
                   {"device", processor.description()},
                   {"binary", describe_origin(stats, time)}},
          .fields = {{"kernel", call.kernel.name()},
                     {"device", processor.name()},
                     {"target", processor.target().name()},
                     {"compiles", stats.compiles},
                     {"disk_hits", stats.disk_hits},
                     {"prepare_seconds", time.count()},
                     {"bytes_moved", call.bytes_moved()}}};
}

void add(Report& report, const Comparison& comparison) {
  report.rows.push_back(
      {"check",
       fmt::format("{} of {} differ from the interpreter", fmt::group_digits(comparison.differing),
                   format_count(comparison.elements, "element", "elements"))});
  if (comparison.tolerance > 0) {
    report.rows.push_back(
        {"tolerance", fmt::format("1/{} of a tensor's largest value, since tiles round differently",
                                  1 / comparison.tolerance)});
  }
  report.fields["check"] = {{"elements", comparison.elements},
                            {"differing", comparison.differing},
                            {"tolerance", comparison.tolerance}};
}

/// A call, with the runtime that was made for it.
struct Setup {
  explicit Setup(const CallRequest& request)
      : options(Options::from_environment()),
        runtime(options),
        call(describe_call(runtime, request)) {}

  Options options;
  Runtime runtime;
  Call call;
};

void run(const Setup& setup, const std::string& kernel, const RunRequest& request, bool json) {
  const Options& options = setup.options;
  const Runtime& runtime = setup.runtime;
  const Call& call = setup.call;
  const std::vector<Output> outputs = plan_outputs(call, request.outputs);
  const Processor processor(options, request.device);
  const PlacedCall placed(call, processor);

  Report report = prepare(runtime, call, placed, processor);
  const Seconds time = processor.time([&] { call.kernel(placed.arguments()); });
  runtime.check();
  report.rows.push_back(
      {"run", fmt::format("{} moved in {}", format_bytes(call.bytes_moved()), format_time(time))});
  report.fields["run_seconds"] = time.count();
  report.fields["launches"] = runtime.stats().launches;
  report.fields["outputs"] = Json::array();

  if (request.check || !outputs.empty()) placed.download();
  if (request.check) {
    const Comparison comparison = compare_with_interpreter(call, placed, kernel, options);
    add(report, comparison);
    if (comparison.differing > 0) {
      report.print(json);
      throw Error("the check failed, so nothing was written: " + comparison.first_difference);
    }
  }
  write_outputs(outputs, call, placed);
  for (const Output& output : outputs) {
    report.rows.push_back({"wrote", output.path});
    report.fields["outputs"].push_back(output.path.native());
  }
  report.print(json);
}

void bench(const Setup& setup, const std::string& device, bool json) {
  const auto& [options, runtime, call] = setup;
  const Processor processor(options, device);
  const PlacedCall placed(call, processor);

  Report report = prepare(runtime, call, placed, processor);
  const Bandwidth speed = measure_bandwidth(call, placed, processor);
  runtime.check();
  report.rows.push_back({"median", fmt::format("{} moved in {}", format_bytes(speed.bytes),
                                               format_time(speed.call_time))});
  report.rows.push_back({"speed", fmt::format("{:.1f} GB/s, {:.0f}% of a plain copy's {:.1f} GB/s",
                                              speed.call_gb_per_second(), speed.percent_of_copy(),
                                              speed.copy_gb_per_second())});
  report.fields["median_seconds"] = speed.call_time.count();
  report.fields["gb_per_second"] = speed.call_gb_per_second();
  report.fields["copy_gb_per_second"] = speed.copy_gb_per_second();
  report.print(json);
}

}  // namespace

int run_call(const CallRequest& call_request, const RunRequest& request, bool json) {
  const Setup setup(call_request);
  with_member_names(setup.call, [&] { run(setup, call_request.kernel, request, json); });
  return 0;
}

int bench_call(const CallRequest& call_request, const std::string& device, bool json) {
  const Setup setup(call_request);
  with_member_names(setup.call, [&] { bench(setup, device, json); });
  return 0;
}

}  // namespace kiln::cli
