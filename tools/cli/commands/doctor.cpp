#include <fmt/format.h>

#include "src/runtime/diagnosis.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/errors.hpp"
#include "tools/cli/json.hpp"
#include "tools/cli/report.hpp"

namespace kiln::cli {
namespace {

using runtime::Finding;

std::vector<std::string> ready_devices(const std::vector<Finding>& findings) {
  std::vector<std::string> devices;
  for (const Finding& finding : findings) {
    if (finding.is_ready_device) devices.push_back(finding.topic);
  }
  return devices;
}

void print_text(const std::vector<Finding>& findings, const std::vector<std::string>& devices) {
  std::vector<Row> rows;
  for (const Finding& finding : findings) {
    rows.push_back({finding.topic, finding.ok ? "ok" : "problem", finding.summary});
    for (const std::string& detail : finding.details) rows.push_back({"", "", detail});
  }
  print_table(rows);
  if (devices.empty()) {
    fmt::print("\nKiln cannot compile for any device of this machine.\n");
  } else {
    fmt::print("\nKiln can compile and run kernels on: {}\n", fmt::join(devices, ", "));
  }
}

}  // namespace

int doctor(bool json) {
  const std::vector<Finding> findings = runtime::diagnose(Options::from_environment());
  const std::vector<std::string> devices = ready_devices(findings);
  if (json) {
    Json list = Json::array();
    for (const Finding& finding : findings) {
      list.push_back({{"topic", finding.topic},
                      {"ok", finding.ok},
                      {"summary", finding.summary},
                      {"details", finding.details}});
    }
    print_json({{"version", version()}, {"devices", devices}, {"findings", list}});
  } else {
    print_text(findings, devices);
  }
  return devices.empty() ? exit_failure : 0;
}

}  // namespace kiln::cli
