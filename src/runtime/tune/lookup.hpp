// What tuning has found for a call's key and device.
#pragma once

#include "src/runtime/deploy/winners.hpp"
#include "src/runtime/engine.hpp"

namespace kiln::runtime::tune {

/// From the cache folder, or else from a bundle.
deploy::Winners find_winners(Engine& engine, const ir::Kernel& kernel,
                             const ir::Specialization& specialization, const OpenDevice& device);

/// Adds to those in the cache folder, or replaces them. Throws Error if it cannot.
void save_winners(Engine& engine, const ir::Kernel& kernel,
                  const ir::Specialization& specialization, const OpenDevice& device,
                  const deploy::Winners& winners);

}  // namespace kiln::runtime::tune
