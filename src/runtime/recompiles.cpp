#include "src/runtime/recompiles.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "src/signature/key.hpp"

namespace kiln::runtime {
namespace {

/// Unlike the key's digest of the code, this is the same for every schedule that tuning chose.
std::string digest_of_text(const ir::Kernel& kernel) {
  std::string text;
  for (const auto& source : kernel.sources) text += source->text;
  return cache::digest(text);
}

/// Whether the argument's value, or one of its sizes, is part of the key.
bool has_constant(const ir::Kernel& kernel, std::string_view name) {
  const auto parameter = std::ranges::find(kernel.parameters, name, &ir::Parameter::name);
  return parameter->kind == ir::Parameter::Kind::constant ||
         std::ranges::any_of(parameter->axes, [&](const ir::Axis& axis) {
           return axis.dimension >= 0 && kernel.dimensions[axis.dimension].is_constant;
         });
}

/// A const that the lengths choose has few values by construction.
bool is_chosen(const ir::Kernel& kernel, std::string_view name) {
  return std::ranges::any_of(kernel.parameters, [name](const ir::Parameter& parameter) {
    return parameter.name == name && parameter.default_choice;
  });
}

std::string blame_argument(const ir::Kernel& kernel, std::string_view name,
                           const std::set<std::string>& values) {
  return fmt::format("argument '{}' has been {}; {}", name, fmt::join(values, ", "),
                     has_constant(kernel, name) ? "a value or size that varies should not be const"
                                                : "each dtype and layout has its own binary");
}

}  // namespace

std::string Recompiles::count(const ir::Kernel& kernel, const cache::Key& compiled) {
  // More than a model has dtypes, layouts or head sizes.
  constexpr std::size_t too_many = 8;
  // Every composed optimizer has one name, and its parameters tell it from the others.
  std::string identity = kernel.name;
  for (const cache::Field& field : compiled.fields) {
    if (field.name.starts_with(signature::argument_prefix)) identity += ' ' + field.name;
  }
  const std::lock_guard lock(mutex_);
  History& history = kernels_[identity];
  if (history.has_warned) return {};
  for (const auto& [field, value] : compiled.fields) {
    const bool is_argument = field.starts_with(signature::argument_prefix);
    if (!is_argument && field != "code") continue;
    if (is_argument && is_chosen(kernel, field.substr(signature::argument_prefix.size()))) continue;
    std::set<std::string>& values = history.values_by_field[field];
    values.insert(is_argument ? value : digest_of_text(kernel));
    if (values.size() < too_many) continue;
    const std::string cause =
        is_argument
            ? blame_argument(kernel, field.substr(signature::argument_prefix.size()), values)
            : fmt::format("it has had {} texts; pass what varies as an argument", too_many);
    history = {.has_warned = true};
    return fmt::format("{} keeps being compiled again: {}", kernel.name, cause);
  }
  return {};
}

}  // namespace kiln::runtime
