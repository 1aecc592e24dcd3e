// Binaries that assume less than a call offers, and so can stand in for the call's own.
#pragma once

#include <optional>
#include <vector>

#include "cache/key.hpp"
#include "ir/kernel.hpp"
#include "ir/specialization.hpp"

namespace kiln::signature {

/// Those that only tensors have which the call leaves out. They count as 0.
std::vector<bool> absent_dimensions(const ir::Kernel& kernel,
                                    const ir::Specialization& specialization);

/// `specialization`, then those that the same call meets at other lengths, and the ones that serve
/// all of these in any layout. Some may be equal.
std::vector<ir::Specialization> with_fallbacks(const ir::Kernel& kernel,
                                               const ir::Specialization& specialization);

struct StandIn {
  ir::Specialization specialization;
  /// How many facts about the layout it leaves unused.
  int loss = 0;
};

/// What the key `offered` assumes, if that holds for a call with the specialization `wanted` and
/// the key `wanted_key`. The targets are not compared.
std::optional<StandIn> stand_in(const ir::Kernel& kernel, const ir::Specialization& wanted,
                                const cache::Key& wanted_key, const cache::Key& offered);

}  // namespace kiln::signature
