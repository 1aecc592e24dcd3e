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
  std::string text =
      fmt::format("{}({}), {}, {}", value_of(key.fields, "kernel"), fmt::join(arguments, ", "),
                  value_of(key.fields, "call"), value_of(key.fields, "layout"));
  for (const auto& [name, value] : key.fields) {
    if (name == "settings") text += ", tuned to " + value;
    if (name == "tuned on") text += ": the tuning for " + value;
  }
  return detail::printable(text);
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

void Nearest::consider(const cache::Key& other, bool has_right_target) {
  if (value_of(other.fields, "kernel") != value_of(wanted_.fields, "kernel")) return;
  cache::Key compared = other;
  const std::string_view target = value_of(wanted_.fields, "target");
  for (cache::Field& field : compared.fields) {
    if (has_right_target && field.name == "target") field.value = target;
  }
  std::vector<Difference> all = signature::differences(compared, wanted_);
  if (all.empty()) return;
  // Among equals, a key of the same target and build says more of what the program did, and
  // failing that, one whose target is of the same family.
  std::size_t fields = 3 * all.size();
  for (const std::string_view name : {"target", "compiler"}) {
    fields += value_of(compared.fields, name) == value_of(wanted_.fields, name) ? 0 : 1;
  }
  const auto unlike = std::ranges::mismatch(target, value_of(other.fields, "target")).in1;
  const std::pair distance(fields, static_cast<std::size_t>(target.end() - unlike));
  if (best_ && distance >= distance_) return;
  best_ = other;
  differences_ = std::move(all);
  distance_ = distance;
}

}  // namespace kiln::signature
