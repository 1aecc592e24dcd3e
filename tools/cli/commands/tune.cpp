#include <fmt/format.h>

#include "tools/cli/commands.hpp"
#include "tools/cli/json.hpp"
#include "tools/cli/placed_call.hpp"
#include "tools/cli/report.hpp"

namespace kiln::cli {

int tune_call(const CallRequest& call_request, const std::string& device, bool json) {
  const Options options = Options::from_environment();
  const Call call = describe_call(Runtime(options), call_request);
  const Processor processor(options, device);
  const PlacedCall placed(call, processor);
  const Tuning tuning = call.kernel.tune(placed.arguments());

  Json trials = Json::array();
  std::vector<Row> rows{{"settings", "time"}};
  for (const auto& [settings, seconds, problem] : tuning.trials) {
    trials.push_back({{"settings", settings}, {"seconds", seconds}, {"problem", problem}});
    rows.push_back({settings, problem.empty() ? format_time(Seconds(seconds)) : problem});
  }
  if (json) {
    print_json({{"kernel", call.kernel.name()},
                {"device", processor.name()},
                {"settings", tuning.settings},
                {"seconds", tuning.seconds},
                {"default_seconds", tuning.default_seconds},
                {"trials", trials}});
    return 0;
  }
  print_table(rows);
  fmt::print("\n");
  print_table({{"device", processor.description()},
               {"defaults", format_time(Seconds(tuning.default_seconds))},
               {"kept", fmt::format("{}: {}, {:.2f}x their speed", tuning.settings,
                                    format_time(Seconds(tuning.seconds)),
                                    tuning.default_seconds / tuning.seconds)}});
  return 0;
}

}  // namespace kiln::cli
