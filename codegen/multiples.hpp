// Counts in whole units. A count is not negative, and a size is positive.
#pragma once

namespace kiln::codegen {

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
constexpr int round_up(int count, int size) { return ceil_div(count, size) * size; }

}  // namespace kiln::codegen
