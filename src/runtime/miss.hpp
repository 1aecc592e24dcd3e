// Why no cache had a key.
#pragma once

#include <string>

#include "src/runtime/engine.hpp"

namespace kiln::runtime {

/// What is wrong with the key's entry, or else how the kernel's nearest key differs.
std::string explain_miss(Engine& engine, const cache::Key& key, const codegen::Target& target);

}  // namespace kiln::runtime
