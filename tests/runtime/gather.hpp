#pragma once

#include <string_view>

namespace kiln::test {

/// A check that only the device can make, and then a store.
inline constexpr std::string_view gather_text = R"(
kernel gather(table: f32[size], ids: i32[n], y: out f32[n]) {
  each i in n {
    let id = ids[i]
    require 0 <= id and i64(id) < size, "ids[{}] is {}, but 'table' has {} elements", i, id, size
  }
  each i in n { y[i] = table[ids[i]] }
})";

}  // namespace kiln::test
