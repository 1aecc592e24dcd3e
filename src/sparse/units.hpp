// How attention reads a layout. Whatever its block, it is cut into units of 16 tokens.
//
// block_groups is [2, 1 or heads, groups, 12]. Side 0 groups the units of queries and lists the
// units of keys that they see; side 1 is the reverse. Every unit is in one group of each side.
// Groups come longest list first, and then empty ones. A group's record holds:
//
//   0 to 7   its own units, ascending, and then `no_unit`
//   8        where its list starts in block_units, a multiple of 8
//   9        how many entries at the list's front are full: live for all of its own units
//   10       the number of entries
//   11       one past the highest token in the list
//
// block_units holds the lists, and is never empty. A list has its full entries ascending, the
// others ascending, and `no_unit << 8` up to a multiple of 8. An entry is `unit << 8 | bits`, where
// bit i says that it is live for own unit i.
#pragma once

#include <cstdint>

namespace kiln::sparse {

constexpr std::int64_t unit_tokens = 16;
constexpr std::int64_t group_units = 8;
constexpr std::int64_t record_size = 12;
constexpr std::int32_t no_unit = 1 << 22;

}  // namespace kiln::sparse
