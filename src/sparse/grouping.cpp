// Groups the units that see alike, so that a program's tiles hold few dead blocks.
#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <utility>

#include "kiln/error.hpp"
#include "kiln/sparse.hpp"
#include "src/sparse/units.hpp"

namespace kiln::sparse {
namespace {

using Bits = std::vector<std::uint64_t>;
using Units = std::vector<std::int32_t>;

/// One side of one head: for each block, the set of blocks that it sees on the other side.
struct Side {
  std::vector<Bits> sets;
  std::int32_t block_units;

  Side(const Layout& layout, std::int64_t head, bool of_keys)
      : sets(of_keys ? layout.columns() : layout.rows(),
             Bits(((of_keys ? layout.rows() : layout.columns()) + 63) / 64)),
        block_units(static_cast<std::int32_t>(layout.block() / unit_tokens)) {
    for (std::int64_t row = 0; row < layout.rows(); ++row) {
      for (std::int64_t column = 0; column < layout.columns(); ++column) {
        const std::int64_t own = of_keys ? column : row, other = of_keys ? row : column;
        sets[own][other / 64] |= std::uint64_t{layout.is_live(head, row, column)} << other % 64;
      }
    }
  }

  [[nodiscard]] const Bits& seen_by(std::int32_t unit) const { return sets[unit / block_units]; }

  [[nodiscard]] std::int64_t units_in(const Bits& set) const {
    std::int64_t blocks = 0;
    for (const std::uint64_t word : set) blocks += std::popcount(word);
    return blocks * block_units;
  }

  /// All the units, ascending but for what `key` says of each.
  template <typename Key>
  [[nodiscard]] Units sorted_by(const Key& key) const {
    Units order(sets.size() * block_units);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::int32_t unit) {
      return std::pair<decltype(key(unit)), std::int32_t>(key(unit), unit);
    });
    return order;
  }
};

/// Keeps neighbours together, but takes out global rows, which see far more than most.
Units order_by_size(const Side& side) {
  std::vector<std::uint64_t> sizes;
  for (const Bits& set : side.sets) sizes.push_back(side.units_in(set));
  std::vector<std::uint64_t> ranked = sizes;
  std::ranges::sort(ranked);
  const std::uint64_t usual = std::max<std::uint64_t>(ranked[ranked.size() / 4], 1);
  return side.sorted_by([&](std::int32_t unit) {
    return std::bit_width(sizes[unit / side.block_units] / (2 * usual));
  });
}

/// Brings equal rows together however far apart they lie, as in a strided pattern.
Units order_by_content(const Side& side) {
  return side.sorted_by([&](std::int32_t unit) -> const Bits& { return side.seen_by(unit); });
}

/// A program's time, in sixteenths of a step: its start, its steps, and the masks that some need.
std::int64_t time_of_group(std::int64_t entries, std::int64_t full) {
  const std::int64_t steps = (entries + group_units - 1) / group_units;
  return 24 + 16 * steps + 2 * (steps - full / group_units);
}

struct Partition {
  std::int64_t time = 0;
  std::vector<Units> groups;
};

/// The quickest way to cut `order` into runs.
Partition cut_into_groups(const Side& side, const Units& order) {
  const std::int64_t count = std::ssize(order);
  std::vector<std::int64_t> time(count + 1, std::numeric_limits<std::int64_t>::max()), end(count);
  time[count] = 0;
  for (std::int64_t first = count - 1; first >= 0; --first) {
    Bits any = side.seen_by(order[first]), all = any;
    for (std::int64_t last = first; last < std::min(first + group_units, count); ++last) {
      const Bits& seen = side.seen_by(order[last]);
      std::ranges::transform(any, seen, any.begin(), std::bit_or{});
      std::ranges::transform(all, seen, all.begin(), std::bit_and{});
      const auto total = time_of_group(side.units_in(any), side.units_in(all)) + time[last + 1];
      if (total > time[first]) continue;
      time[first] = total;
      end[first] = last + 1;
    }
  }
  Partition partition{.time = time[0]};
  for (std::int64_t first = 0; first < count; first = end[first]) {
    std::ranges::sort(
        partition.groups.emplace_back(order.begin() + first, order.begin() + end[first]));
  }
  return partition;
}

struct Group {
  Units own;
  std::int32_t start = 0, full = 0, entries = 0, extent = 0;
};

/// Appends the list of what `own` sees to `lists`.
Group list_group(const Side& side, const Units& own, Units& lists) {
  const std::int64_t start = std::ssize(lists);
  Units partial;
  std::int32_t end_block = 0;
  for (std::int32_t word = 0; word < std::ssize(side.sets[0]); ++word) {
    std::uint64_t any = 0;
    for (const std::int32_t unit : own) any |= side.seen_by(unit)[word];
    for (; any != 0; any &= any - 1) {
      const int bit = std::countr_zero(any);
      std::int32_t bits = 0;
      for (std::size_t i = 0; i < own.size(); ++i) {
        bits |= static_cast<std::int32_t>(side.seen_by(own[i])[word] >> bit & 1) << i;
      }
      end_block = word * 64 + bit + 1;
      Units& list = bits == (1 << own.size()) - 1 ? lists : partial;
      for (std::int32_t i = 0; i < side.block_units; ++i) {
        list.push_back(((word * 64 + bit) * side.block_units + i) << 8 | bits);
      }
    }
  }
  const auto full = static_cast<std::int32_t>(std::ssize(lists) - start);
  lists.insert(lists.end(), partial.begin(), partial.end());
  while (lists.size() % group_units != 0) lists.push_back(no_unit << 8);
  if (std::ssize(lists) > std::numeric_limits<std::int32_t>::max()) {
    throw ArgumentError("the layout has too many live blocks: its lists pass 2^31 entries");
  }
  return {own, static_cast<std::int32_t>(start), full,
          full + static_cast<std::int32_t>(partial.size()),
          static_cast<std::int32_t>(end_block * unit_tokens * side.block_units)};
}

std::vector<Group> groups_of(const Side& side, Units& lists) {
  const Partition by_size = cut_into_groups(side, order_by_size(side));
  const Partition by_content = cut_into_groups(side, order_by_content(side));
  std::vector<Group> groups;
  for (const Units& own : (by_content.time < by_size.time ? by_content : by_size).groups) {
    groups.push_back(list_group(side, own, lists));
  }
  std::ranges::sort(groups, {},
                    [](const Group& group) { return std::pair(-group.entries, group.own[0]); });
  return groups;
}

bool has_equal_heads(const Layout& layout) {
  for (std::int64_t head = 1; head < layout.heads(); ++head) {
    for (std::int64_t row = 0; row < layout.rows(); ++row) {
      for (std::int64_t column = 0; column < layout.columns(); ++column) {
        if (layout.is_live(head, row, column) != layout.is_live(0, row, column)) return false;
      }
    }
  }
  return true;
}

}  // namespace

std::pair<Table, Table> Layout::for_attention() const {
  const std::int64_t heads = has_equal_heads(*this) ? 1 : heads_;
  Units lists;
  std::vector<std::vector<Group>> parts;
  std::int64_t most = 0;
  for (const bool of_keys : {false, true}) {
    for (std::int64_t head = 0; head < heads; ++head) {
      parts.push_back(groups_of(Side(*this, head, of_keys), lists));
      most = std::max(most, std::ssize(parts.back()));
    }
  }
  if (lists.empty()) lists.assign(group_units, no_unit << 8);

  Table records{{2, heads, most, record_size}, {}};
  for (std::vector<Group>& groups : parts) {
    groups.resize(most);
    for (Group& group : groups) {
      group.own.resize(group_units, no_unit);
      records.values.insert(records.values.end(), group.own.begin(), group.own.end());
      records.values.insert(records.values.end(),
                            {group.start, group.full, group.entries, group.extent});
    }
  }
  return {std::move(records), Table{{std::ssize(lists)}, std::move(lists)}};
}

}  // namespace kiln::sparse
