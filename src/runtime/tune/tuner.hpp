// The search for a call's fastest settings.
#pragma once

#include "src/runtime/loaded_kernel.hpp"

namespace kiln::runtime::tune {

/// Each round tries every change of one setting, and keeps the best, until none gains. `call` is
/// what `arguments` were bound to. It stores nothing.
Tuning search(const LoadedKernel& kernel, Kernel::Arguments arguments, const signature::Call& call);

}  // namespace kiln::runtime::tune
