#include "src/runtime/binaries.hpp"

#include <algorithm>

namespace kiln::runtime {

const Binary& Binaries::get(const cache::Key& key,
                            const std::function<std::unique_ptr<Binary>()>& load) {
  Slot& slot = slot_of(key);
  const std::lock_guard slot_lock(slot.mutex);
  if (!slot.binary) {
    slot.binary = load();
    const std::lock_guard lock(mutex_);
    loaded_keys_.push_back(key);
  }
  return *slot.binary;
}

void Binaries::for_each_key(const std::function<void(const cache::Key&)>& visit) {
  const std::lock_guard lock(mutex_);
  std::ranges::for_each(loaded_keys_, visit);
}

Binaries::Slot& Binaries::slot_of(const cache::Key& key) {
  std::vector<std::string> whole;
  for (const auto& [name, value] : key.fields) whole.insert(whole.end(), {name, value});
  const std::lock_guard lock(mutex_);
  return slots_[whole];
}

}  // namespace kiln::runtime
