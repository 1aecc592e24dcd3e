// The binaries that one runtime has in memory, by key.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cache/key.hpp"
#include "src/runtime/binary.hpp"

namespace kiln::runtime {

/// Use it inside a CriticalSection.
class Binaries {
 public:
  /// Calls `load` if there is none yet, and only once however many threads ask. The binary lives as
  /// long as this does.
  const Binary& get(const cache::Key& key, const std::function<std::unique_ptr<Binary>()>& load);
  void for_each_key(const std::function<void(const cache::Key&)>& visit);

 private:
  struct Slot {
    std::mutex mutex;
    std::unique_ptr<Binary> binary;
  };

  Slot& slot_of(const cache::Key& key);

  std::mutex mutex_;
  std::map<std::vector<std::string>, Slot> slots_;
  std::vector<cache::Key> loaded_keys_;
};

}  // namespace kiln::runtime
