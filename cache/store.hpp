// The disk cache: finds the entry for a key, or builds it once and keeps it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "cache/entry.hpp"
#include "cache/folder.hpp"
#include "cache/key.hpp"

namespace kiln::cache {

struct StoreOptions {
  /// Empty for no disk: every lookup builds, and nothing is reported.
  std::filesystem::path folder;
  std::uint64_t max_bytes = std::uint64_t{4} << 30;
  std::uint64_t max_entries = 100'000;
  /// Hears of the store's first fault, with no lock held.
  std::function<void(std::string_view)> warn;
  /// How long to wait for another builder of the same key before building it too.
  std::chrono::milliseconds lock_deadline = std::chrono::seconds(60);
  /// Whether to use a folder and entries that other users can write.
  bool is_shared = false;
};

struct Lookup {
  Entry entry;
  bool was_cached = false;
  /// Why the entry could not be stored, or else empty.
  std::string fault;
};

/// Holds no mutex and no open file between calls, so any thread or forked child may use it.
class Store {
 public:
  /// Touches no file.
  explicit Store(StoreOptions options);

  /// The stored entry, if its whole key equals `key` and `accept` agrees. Otherwise what `build`
  /// returns, which is given `key` and stored. Only the callbacks' own exceptions pass through.
  Lookup get(const Key& key, const std::function<bool(const Entry&)>& accept,
             const std::function<Entry()>& build);

  /// The same without building, so it takes no lock and creates no file.
  std::optional<Entry> find(const Key& key, const std::function<bool(const Entry&)>& accept);

  [[nodiscard]] const StoreOptions& options() const { return options_; }

 private:
  /// Why no entry may be read from the folder or put there, or else nothing.
  [[nodiscard]] std::string distrust() const;
  void warn_once(std::string_view fault);

  StoreOptions options_;
  std::atomic<bool> has_warned_ = false;
};

}  // namespace kiln::cache
