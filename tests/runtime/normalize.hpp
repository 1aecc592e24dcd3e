#pragma once

#include <string_view>

namespace kiln::test {

/// Uses every part of a workspace: scratch, a reduction, and values that pass between stages.
inline constexpr std::string_view normalize_text = R"(
  kernel normalize(x: inout f32[*n], to: f32 = 1) {
    scratch doubled: f32[*n]
    each i in n {
      doubled[i] = x[i] * 2
      reduce total = sum(x[i])
    }
    each i in n { x[i] = doubled[i] * (to / total / 2) }
  })";

}  // namespace kiln::test
