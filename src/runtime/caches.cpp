#include "src/runtime/caches.hpp"

namespace kiln::runtime {

Caches::Caches(const Options& options, Messages& messages)
    : bundles(options.interpret ? Options() : options,
              [&](const std::string& problem) {
                if (!options.compile) throw Error(problem);
                messages.leave_warning(problem);
              }),
      folder({.folder = options.cache_dir,
              .max_bytes = options.cache_max_size,
              .max_entries = options.cache_max_entries,
              .warn = [&messages](std::string_view warning) { messages.leave_warning(warning); },
              .is_shared = options.cache_shared}) {
  if (!options.remote_cache.empty()) remote.emplace(options.remote_cache, folder.options().warn);
}

}  // namespace kiln::runtime
