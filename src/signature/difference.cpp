#include "src/signature/difference.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "ir/scalar.hpp"
#include "kiln/detail/text.hpp"
#include "src/signature/key.hpp"

namespace kiln::signature {
namespace {

Difference difference_in(std::string_view field, std::string_view from, std::string_view to) {
  if (field == "code" || field == "compiler") {
    from = from.substr(0, 8);
    to = to.substr(0, 8);
  }
  const std::size_t from_axes = from.find('['), to_axes = to.find('[');
  if (std::max(from_axes, to_axes) != std::string_view::npos &&
      from.substr(from_axes) == to.substr(to_axes)) {
    from = from.substr(0, from_axes);
    to = to.substr(0, to_axes);
  }
  if (field.starts_with(argument_prefix)) field.remove_prefix(argument_prefix.size());
  return {std::string(field), std::string(from.empty() ? "none" : from),
          std::string(to.empty() ? "none" : to)};
}

}  // namespace

std::string describe_call(const cache::Key& key) {
  std::vector<std::string> arguments;
  for (const auto& [name, value] : key.fields) {
    const bool is_plain_scalar = ir::dtype_named(value).has_value();
    if (!name.starts_with(argument_prefix) || is_plain_scalar || value == "absent") continue;
    arguments.push_back(name.substr(argument_prefix.size()) + "=" + value);
  }
  const std::string_view device = value_of(key.fields, "tuned on");
  return detail::printable(fmt::format("{}({}), {}, {}{}{}", value_of(key.fields, "kernel"),
                                       fmt::join(arguments, ", "), value_of(key.fields, "call"),
                                       value_of(key.fields, "layout"),
                                       device.empty() ? "" : ": the tuning for ", device));
}

std::vector<Difference> differences(const cache::Key& from, const cache::Key& to) {
  std::vector<Difference> all;
  for (const auto& [name, value] : to.fields) {
    const std::string_view before = value_of(from.fields, name);
    if (before != value) all.push_back(difference_in(name, before, value));
  }
  for (const auto& [name, value] : from.fields) {
    if (value_of(to.fields, name).empty()) all.push_back(difference_in(name, value, ""));
  }
  return all;
}

std::string describe(const std::vector<Difference>& all) {
  std::string text;
  for (const auto& [name, from, to] : all) {
    text += fmt::format("{}{}: {} -> {}", text.empty() ? "" : ", ", name, from, to);
  }
  return detail::printable(text);
}

void Nearest::consider(const cache::Key& other) {
  if (value_of(other.fields, "kernel") != value_of(wanted_.fields, "kernel")) return;
  const std::size_t count = differences(other, wanted_).size();
  if (count == 0) return;
  // Among equals, a key of the same target and build says more of what the program did.
  std::size_t distance = 3 * count;
  for (const std::string_view name : {"target", "compiler"}) {
    distance += value_of(other.fields, name) == value_of(wanted_.fields, name) ? 0 : 1;
  }
  if (best_ && distance >= distance_) return;
  best_ = other;
  distance_ = distance;
}

}  // namespace kiln::signature
