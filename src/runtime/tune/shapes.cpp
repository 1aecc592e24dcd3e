#include "src/runtime/tune/shapes.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"
#include "src/signature/spelling.hpp"

namespace kiln::runtime::tune {
namespace {

/// Those of a call that has none of its optional tensors and axes.
std::vector<int> unspoken_classes(const ir::Kernel& kernel) {
  std::vector<int> classes(kernel.dimensions.size());
  for (const ir::Parameter& parameter : kernel.parameters) {
    for (const ir::Axis& axis : parameter.axes) {
      if (axis.is_optional && axis.dimension >= 0) classes[axis.dimension] = class_of(1);
    }
  }
  return classes;
}

}  // namespace

std::string describe_shapes(const ir::Kernel& kernel, std::span<const std::int64_t> dimensions) {
  const std::vector<int> unspoken = unspoken_classes(kernel);
  std::vector<std::string> words;
  for (std::size_t i = 0; i < dimensions.size(); ++i) {
    if (class_of(dimensions[i]) == unspoken[i]) continue;
    words.push_back(
        fmt::format("{}<={}", kernel.dimensions[i].name,
                    dimensions[i] == 0 ? 0 : std::bit_ceil<std::uint64_t>(dimensions[i])));
  }
  return fmt::format("{}", fmt::join(words, " "));
}

std::vector<int> read_shapes(const ir::Kernel& kernel, std::string_view text) {
  std::vector<int> classes = unspoken_classes(kernel);
  while (!text.empty()) {
    const std::string_view word = signature::take_until(text, " ");
    const std::size_t sign = std::min(word.find("<="), word.size());
    const auto dimension =
        std::ranges::find(kernel.dimensions, word.substr(0, sign), &ir::Dimension::name);
    const auto most =
        signature::read_number<std::int64_t>(word.substr(std::min(sign + 2, word.size())));
    if (dimension == kernel.dimensions.end() || !most || *most < 0) {
      throw Error(fmt::format("'{}' is no bound on a dimension of {}", detail::printable(word),
                              kernel.name));
    }
    classes[dimension - kernel.dimensions.begin()] = class_of(*most);
  }
  return classes;
}

}  // namespace kiln::runtime::tune
