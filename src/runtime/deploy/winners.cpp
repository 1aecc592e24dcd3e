#include "src/runtime/deploy/winners.hpp"

#include <fmt/format.h>

#include "kiln/error.hpp"
#include "src/runtime/deploy/manifest_line.hpp"

namespace kiln::runtime::deploy {

cache::Key key_of_winners(cache::Key untuned, const std::string& device) {
  untuned.fields.push_back({"tuned on", device});
  return untuned;
}

cache::Entry entry_of(cache::Key key, const Winners& winners) {
  cache::Entry entry{.key = std::move(key)};
  for (const auto& [shapes, choices] : winners) entry.notes.push_back({shapes, choices});
  return entry;
}

void add_winners(const cache::Entry& entry, Winners& winners) {
  for (const auto& [shapes, choices] : entry.notes) winners.emplace(shapes, choices);
}

void keep_winners(cache::Store& folder, const cache::Key& key, const Winners& winners) {
  // The store asks again once it holds the key's lock, so two that tune at once lose nothing.
  Winners merged = winners;
  const auto merge = [&](const cache::Entry& stored) {
    merged = winners;
    add_winners(stored, merged);
    return false;
  };
  const cache::Lookup lookup = folder.get(key, merge, [&] { return entry_of(key, merged); });
  if (!lookup.fault.empty()) throw Error(lookup.fault);
}

std::string tuned_words(const std::string& device, const Winners::value_type& winner) {
  return fmt::format(" {} {} {} {}", tuned_word, quoted_word(device), quoted_word(winner.first),
                     quoted_word(winner.second));
}

}  // namespace kiln::runtime::deploy
