// The way from a key to its binary: memory, bundles, the cache folder, the remote cache, and last
// the compiler.
#pragma once

#include "src/runtime/engine.hpp"

namespace kiln::runtime {

/// It lives as long as the engine.
const Binary& find_binary(Engine& engine, const ir::Kernel& kernel,
                          const ir::Specialization& specialization, const OpenDevice& device);

/// Fills the caches and loads nothing. Throws Error if the entry cannot be stored on disk.
cache::Lookup cache_binary(Engine& engine, const Compilation& compilation);

}  // namespace kiln::runtime
