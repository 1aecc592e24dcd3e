#include "src/runtime/finding.hpp"

#include <exception>
#include <sstream>
#include <utility>

namespace kiln::runtime {

Finding examine(std::string topic, const std::function<std::string()>& check) {
  Finding finding{.topic = std::move(topic)};
  std::istringstream report;
  try {
    report.str(check());
    finding.ok = true;
  } catch (const std::exception& error) {
    report.str(error.what());
  }
  std::getline(report, finding.summary);
  for (std::string line; std::getline(report >> std::ws, line);) finding.details.push_back(line);
  return finding;
}

}  // namespace kiln::runtime
