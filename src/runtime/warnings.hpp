// The remarks that a call says unasked.
#pragma once

#include <string>
#include <vector>

#include "src/runtime/compiler.hpp"

namespace kiln::runtime {

/// For an entry that was compiled from an equal Compilation. Runs no pass unless there are some.
std::vector<std::string> warnings_in(const cache::Entry& entry, const Compilation& compilation);

}  // namespace kiln::runtime
