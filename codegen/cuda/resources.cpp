#include "codegen/cuda/resources.hpp"

#include <algorithm>
#include <charconv>

namespace kiln::codegen {
namespace {

/// The largest number that stands right before `unit`.
int largest(std::string_view log, std::string_view unit) {
  int result = 0;
  for (auto end = log.find(unit); end != std::string_view::npos; end = log.find(unit, end + 1)) {
    const std::size_t start = log.substr(0, end).find_last_not_of("0123456789") + 1;
    int value = 0;
    std::from_chars(log.data() + start, log.data() + end, value);
    result = std::max(result, value);
  }
  return result;
}

}  // namespace

Resources resources_in(std::string_view log) {
  const auto says = [&](std::string_view part) { return log.find(part) != std::string_view::npos; };
  return {.registers = largest(log, " registers"),
          .spill_bytes = largest(log, " bytes spill stores"),
          .shared_bytes = largest(log, " bytes smem"),
          .serialized = says("Potential Performance Loss") || says("is injected")};
}

}  // namespace kiln::codegen
