#include "tools/cli/report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>

#include "kiln/detail/text.hpp"

namespace kiln::cli {
namespace {

/// Three significant digits, in the largest unit that leaves one before the point.
std::string format_scaled(double value, std::initializer_list<std::string_view> units) {
  const auto* unit = units.begin();
  for (; value >= 999.5 && unit + 1 != units.end(); ++unit) value /= 1000;
  const int decimals = (value < 99.95 ? 1 : 0) + (value < 9.995 ? 1 : 0);
  return fmt::format("{:.{}f} {}", value, decimals, *unit);
}

}  // namespace

void print_table(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i + 1 < row.size(); ++i) {
      widths[i] = std::max(widths[i], detail::printable(row[i]).size());
    }
  }
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += fmt::format("{:<{}}", detail::printable(row[i]), widths[i] + 2);
    }
    line.erase(line.find_last_not_of(' ') + 1);
    fmt::print("{}\n", line);
  }
}

std::string printable_lines(std::string_view text, std::string_view indent) {
  std::string result;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find_first_of("\t\n"), text.size());
    const bool starts_line = result.empty() || result.back() == '\n';
    if (starts_line && text[0] != '\n') result += indent;
    result += detail::printable(text.substr(0, end));
    result += end < text.size() ? text[end] : '\n';
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return result;
}

std::string format_time(std::chrono::duration<double> time) {
  return format_scaled(time.count() * 1e6, {"us", "ms", "s"});
}

std::string format_bytes(std::uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  return format_scaled(static_cast<double>(bytes) / 1000, {"kB", "MB", "GB", "TB", "PB", "EB"});
}

std::string format_count(std::uint64_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", fmt::group_digits(count), count == 1 ? one : many);
}

}  // namespace kiln::cli
