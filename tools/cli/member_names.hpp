// The library knows the members of a list by position. A user knows those of a file by name.
#pragma once

#include <functional>

#include "tools/cli/call.hpp"

namespace kiln::cli {

/// Runs `action`. In an error of its, `'p[1]'` becomes `'p.wte.weight'`, and `(member 1)` becomes
/// `(tensor 'wte.weight')`, where the call's lists have names.
void with_member_names(const Call& call, const std::function<void()>& action);

}  // namespace kiln::cli
