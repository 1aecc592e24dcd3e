// How the results of tuning are stored. A cache or a bundle has one entry for each key and device:
// it has the key's fields and "tuned on", no binary, and a note for each class of shapes. A
// manifest has the request followed by: tuned "DEVICE" "SHAPES" "CHOICES".
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "cache/store.hpp"

namespace kiln::runtime::deploy {

/// The text of the choices that won, by the text of their shapes.
using Winners = std::map<std::string, std::string>;

/// From the key of the untuned binary, and a device such as "sm_90a NVIDIA H200".
cache::Key key_of_winners(cache::Key untuned, const std::string& device);

cache::Entry entry_of(cache::Key key, const Winners& winners);
/// Adds those of the entry whose shapes have no winner yet.
void add_winners(const cache::Entry& entry, Winners& winners);
/// Adds to those in the cache folder, or replaces them. Throws Error if it cannot.
void keep_winners(cache::Store& folder, const cache::Key& key, const Winners& winners);

inline constexpr std::string_view tuned_word = "tuned";
/// With a space before each word.
std::string tuned_words(const std::string& device, const Winners::value_type& winner);

}  // namespace kiln::runtime::deploy
