// Calls that are small enough to interpret, but go round each ring, and hang over their edges.
#pragma once

#include <map>
#include <string>

#include "kiln/kiln.hpp"
#include "tests/tiles/call.hpp"

namespace kiln::test {

using NamedCalls = std::map<std::string, Call>;

const NamedCalls& library_calls();
/// Of the benchmarks' kernels, which are written as a user would.
const NamedCalls& users_calls();

}  // namespace kiln::test
