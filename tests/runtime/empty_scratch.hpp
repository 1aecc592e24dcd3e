#pragma once

#include <string_view>

namespace kiln::test {

/// With `m` = 0, a `dot` reads a tile of scratch that has no elements.
inline constexpr std::string_view empty_scratch_text = R"(
kernel k(a: f16[64, 64], y: out f32[64, 64], m: i64) {
  scratch s: f16[m, 64]
  grid i in m { s[i, column_index(64)] = 1 }
  grid i in 1 {
    let rows, columns = row_index(64), column_index(64)
    y[rows, columns] = dot(a[rows, columns], s[rows, columns])
  }
})";

}  // namespace kiln::test
