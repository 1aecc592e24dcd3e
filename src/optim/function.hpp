// A rule's function in the kernel language, whose parameters declare what it needs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::optim {

struct Function {
  enum class Role : std::uint8_t { gradient, param, step, state, number, flag };

  struct Parameter {
    std::string name;
    Role role;
  };

  std::string name;
  std::vector<Parameter> parameters;
  /// All of the text that defines it, or nothing for a function of _rule_functions.kiln.
  std::string text;

  [[nodiscard]] bool takes(Role role) const;
};

Function library_function(std::string_view name);

/// The last function of `text`. Throws CompileError if the text is wrong, or that is no rule.
Function custom_function(std::string_view text);

/// `text` with `prefix` before each name that it defines, so that it can share a file with others.
std::string with_prefix(const std::string& text, std::string_view prefix);

/// `text` with f64 in place of f32, except where it tests or lists types.
std::string widened(const std::string& text);

}  // namespace kiln::optim
