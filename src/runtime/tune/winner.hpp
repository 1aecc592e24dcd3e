// What tuning found, and how it is kept. The cache has one entry for each key and device: it has
// the key's fields and "tuned on", no binary, and a note for each class of shapes. A manifest has
// the request followed by: tuned "DEVICE" "SHAPES" "CHOICES".
#pragma once

#include <bit>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "cache/entry.hpp"
#include "ir/kernel.hpp"

namespace kiln::runtime::tune {

/// Sizes that round up to one power of two are alike.
inline int class_of(std::int64_t size) {
  return size == 0 ? 0 : 1 + static_cast<int>(std::bit_width(static_cast<std::uint64_t>(size - 1)));
}

/// Such as "m<=4096 n<=128", for a call's dimensions. Those that are 0 are left out.
std::string describe_shapes(const ir::Kernel& kernel, std::span<const std::int64_t> dimensions);
/// The class of each dimension. Throws Error.
std::vector<int> read_shapes(const ir::Kernel& kernel, std::string_view text);

/// The text of the choices that won, by the text of their shapes.
using Winners = std::map<std::string, std::string>;

cache::Entry entry_of(cache::Key key, const Winners& winners);
/// Adds those of the entry whose shapes have no winner yet.
void add_winners(const cache::Entry& entry, Winners& winners);

inline constexpr std::string_view manifest_word = "tuned";
/// With a space before each word.
std::string manifest_words(const std::string& device, const Winners::value_type& winner);

}  // namespace kiln::runtime::tune
