// Each reader of outside bytes, as a function that must survive any input. Refusing one with a
// kiln::Error is fine. Any other exception, an InternalError or a sanitizer's report is a finding.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln::test::fuzz {

struct Target {
  std::string_view name;
  void (*read)(std::string_view input);
  /// Inputs that `read` accepts.
  std::vector<std::string> (*seeds)();

  /// Whether the input was accepted. Throws for a finding.
  bool accepts(std::string_view input) const;
};

const std::vector<Target>& targets();

}  // namespace kiln::test::fuzz
