// A rule's function in the kernel language, whose parameters declare what it needs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::optim {

/// What a sum covers.
enum class Extent : std::uint8_t {
  /// All elements of all parameters.
  list,
  member,
  /// The element's row, or its column, in the last two axes.
  row,
  column,
  /// Only the library has these two: Adafactor's estimate from the rows and the columns of the
  /// terms, and the element of the orthogonal matrix that is nearest to them.
  factor,
  orthogonal,
};

struct Function {
  enum class Role : std::uint8_t { gradient, param, step, size, state, sum, number, flag };

  struct Parameter {
    std::string name;
    Role role;
  };

  /// The function that gives the terms of a parameter that is a sum.
  struct Term {
    std::string sum;
    Extent extent;
    std::string name;
    /// Some of the rule's own.
    std::vector<Parameter> parameters;
  };

  std::string name;
  std::vector<Parameter> parameters;
  /// Each takes only sums that come before it.
  std::vector<Term> terms;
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
