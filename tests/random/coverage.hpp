// What a trial exercises, read from its parsed kernel and its data, never from the generator.
#pragma once

#include <set>
#include <string>

#include "ir/kernel.hpp"
#include "tests/random/trial.hpp"

namespace kiln::test {

/// Phrases such as "add on f16" or "scatter".
using Features = std::set<std::string>;

Features required_features();

/// Code whose results nothing uses does not count.
Features features_of(const Trial& trial, const ir::Kernel& kernel);

}  // namespace kiln::test
