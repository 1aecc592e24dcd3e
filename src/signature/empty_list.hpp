// A call whose lists are empty has no binary, and so no host program to check its `require`s.
#pragma once

#include <optional>
#include <span>

#include "ir/kernel.hpp"

namespace kiln::signature {

/// What a call says about one parameter, whatever its members would be.
struct Known {
  std::optional<bool> is_present;
  std::optional<std::uint64_t> bits;
};

/// Throws ArgumentError for a failed `require` that depends on nothing but `parameters`.
void check_known_requirements(const ir::Kernel& kernel, std::span<const Known> parameters);

}  // namespace kiln::signature
