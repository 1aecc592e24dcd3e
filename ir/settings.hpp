// What may be changed about a kernel without changing what it computes: each `tunable`, and each
// knob of each grid.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ir/kernel.hpp"

namespace kiln::ir {

struct Setting {
  /// That of the knob, or the one that the text gives the value. A second one ends in ".2".
  std::string name;
  std::vector<int> values;
};

/// Throws CompileError for a `tunable` whose range is not made of literals, or is too wide.
std::vector<Setting> settings_of(const Kernel& kernel);

/// The values of some settings.
using Choices = std::map<std::string, int>;

/// Throws Error for a name or a value that `settings_of` does not give.
Kernel with_choices(Kernel kernel, const Choices& choices);

/// Such as "stages=3 tile_rows=128", or "defaults".
std::string to_text(const Choices& choices);
/// Throws Error.
Choices choices_from(std::string_view text);

}  // namespace kiln::ir
