#pragma once

#include <string_view>

namespace kiln::test {

/// Its one warp carries a tile of `height` * 4 words for each thread, so from 64 on it spills.
inline constexpr std::string_view crowded_text = R"(
kernel crowded(x: f32[m, 128], y: out f32[const height, 128]) {
  grid i in 1 schedule warps = 1 {
    let rows, columns = row_index(height), column_index(128)
    var acc = f32(0)
    for j in 0..i32(m / height) { acc = acc * acc + x[j * i32(height) + rows, columns] }
    y[rows, columns] = acc
  }
})";

}  // namespace kiln::test
