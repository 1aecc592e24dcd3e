#pragma once

#include <map>
#include <memory>
#include <mutex>

namespace kiln::codegen {

/// The one `Library` for `key`, made by `open` on first use. Failures are not remembered.
template <typename Library, typename Key, typename Open>
const Library& open_once(const Key& key, const Open& open) {
  struct Opened {
    std::mutex mutex;
    std::map<Key, std::unique_ptr<const Library>> libraries;
  };
  // Never destroyed, because the host may still launch from its own exit handlers.
  static auto* const opened = new Opened;

  const std::scoped_lock lock(opened->mutex);
  std::unique_ptr<const Library>& library = opened->libraries[key];
  if (!library) library = open();
  return *library;
}

}  // namespace kiln::codegen
