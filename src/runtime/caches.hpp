// Where one runtime finds entries that are not in memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "cache/remote.hpp"
#include "cache/store.hpp"
#include "src/runtime/deploy/bundles.hpp"
#include "src/runtime/messages.hpp"

namespace kiln::runtime {

struct Caches {
  /// Opens the bundles. One that is unusable is a warning, or an Error if compiling is forbidden.
  Caches(const Options& options, Messages& messages);

  deploy::Bundles bundles;
  cache::Store folder;
  std::optional<cache::Remote> remote;
  std::atomic<std::uint64_t> hits = 0;
};

}  // namespace kiln::runtime
