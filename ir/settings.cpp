#include "ir/settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "ir/builder.hpp"
#include "ir/passes/definitions.hpp"
#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"

namespace kiln::ir {
namespace {

constexpr std::string_view no_choices = "defaults";

/// Names the settings of each operation, which it must be shown in the order of the text.
class SettingNames {
 public:
  explicit SettingNames(const Kernel& kernel) : kernel_(kernel) {}

  std::vector<std::string> of(const Op& op) {
    std::vector<std::string> names;
    if (op.code == Opcode::grid) names.assign(knob_names.begin(), knob_names.end());
    if (op.code == Opcode::tunable) names.push_back(kernel_.values[op.result()].name);
    for (std::string& name : names) {
      if (name.empty()) name = info(op.code).spelling;
      if (const int count = ++counts_[name]; count > 1) name += fmt::format(".{}", count);
    }
    return names;
  }

 private:
  const Kernel& kernel_;
  std::map<std::string, int> counts_;
};

std::vector<int> values_of(Knob knob) {
  if (is_flag(knob)) return {0, 1};
  if (knob == Knob::occupancy) return {1, 2, 3, 4};
  if (knob == Knob::blocks) return {1, 2, 4, 8};
  return knob == Knob::warps ? std::vector{1, 2, 4, 8, 12, 16} : std::vector{1, 2, 3, 4, 6};
}

std::vector<int> values_of(const Op& tunable, const Definitions& definitions) {
  constexpr int most_values = 64;
  const WideInt step = definitions.constant(tunable.operands[1]).value_or(Scalar{}).to_integer();
  const WideInt most = definitions.constant(tunable.operands[2]).value_or(Scalar{}).to_integer();
  if (step <= 0 || most < step || most / step > most_values) {
    fail(tunable.location, "'tunable' needs a step and a largest value, as positive literals",
         fmt::format("there may be up to {} multiples of the step", most_values));
  }
  std::vector<int> values;
  for (WideInt value = step; value <= most; value += step)
    values.push_back(static_cast<int>(value));
  return values;
}

void set_knob(Op& grid, Knob knob, Value value) {
  const auto index = std::ranges::find(grid.knobs, knob) - grid.knobs.begin();
  if (index == std::ssize(grid.knobs)) {
    grid.knobs.push_back(knob);
    grid.operands.emplace_back();
  }
  grid.operands[grid.blocks[0].arguments.size() + index] = value;
}

}  // namespace

std::vector<Setting> settings_of(const Kernel& kernel) {
  const Definitions definitions(kernel);
  SettingNames namer(kernel);
  std::vector<Setting> settings;
  walk(kernel.body, [&](const Op& op) {
    const std::vector<std::string> names = namer.of(op);
    for (std::size_t i = 0; i < names.size(); ++i) {
      settings.push_back({names[i], op.code == Opcode::grid ? values_of(static_cast<Knob>(i))
                                                            : values_of(op, definitions)});
    }
  });
  return settings;
}

Kernel with_choices(Kernel kernel, const Choices& choices) {
  const std::vector<Setting> settings = settings_of(kernel);
  for (const auto& [name, value] : choices) {
    const auto setting = std::ranges::find(settings, name, &Setting::name);
    if (setting != settings.end() && std::ranges::count(setting->values, value) > 0) continue;
    throw Error(
        fmt::format("{} has no setting {}={}", kernel.name, detail::printable(name), value));
  }
  SettingNames namer(kernel);
  std::vector<Op> constants;
  Builder builder(kernel, constants, kernel.location);
  walk(kernel.body, [&](Op& op) {
    const std::vector<std::string> names = namer.of(op);
    for (std::size_t i = 0; i < names.size(); ++i) {
      const auto choice = choices.find(names[i]);
      if (choice == choices.end()) continue;
      if (op.code == Opcode::tunable) {
        op.operands[0] = builder.integer(choice->second, DType::i32);
        continue;
      }
      const auto knob = static_cast<Knob>(i);
      set_knob(op, knob,
               builder.integer(choice->second, is_flag(knob) ? DType::boolean : DType::i32));
    }
  });
  kernel.body.ops.insert(kernel.body.ops.begin(), constants.begin(), constants.end());
  if (!choices.empty()) kernel.choices = to_text(choices);
  return kernel;
}

std::string to_text(const Choices& choices) {
  std::string text;
  for (const auto& [name, value] : choices)
    text += fmt::format("{}{}={}", text.empty() ? "" : " ", name, value);
  return text.empty() ? std::string(no_choices) : text;
}

Choices choices_from(std::string_view text) {
  Choices choices;
  for (std::string_view rest = text == no_choices ? "" : text; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(' '));
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
    const std::size_t equals = word.find('=');
    const std::string_view digits = word.substr(equals + 1);
    const auto [end, error] =
        std::from_chars(digits.begin(), digits.end(), choices[std::string(word.substr(0, equals))]);
    if (equals == std::string_view::npos || error != std::errc() || end != digits.end()) {
      throw Error(fmt::format("'{}' is not of the form NAME=NUMBER", detail::printable(word)));
    }
  }
  return choices;
}

}  // namespace kiln::ir
