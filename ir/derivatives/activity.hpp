// Which values a gradient can reach, and how a loop's variables depend on their past.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <unordered_set>

#include "ir/derivatives/declarations.hpp"

namespace kiln::ir::derivatives {

using Values = std::unordered_set<Value>;

/// The values that change smoothly with `seeds`, or with the tensors that `is_source` accepts. An
/// integer counts if it holds such a float's bits, so that a gradient which gets there is refused.
Values active_values(const Kernel& kernel, const Declarations& declarations, const Block& block,
                     std::span<const Value> seeds, const std::function<bool(int)>& is_source);

/// `add`, `min` or `max`, if the loop only joins variable `i` with other values in that way, and
/// nothing else that is active uses it.
std::optional<Opcode> accumulation_of(const Op& loop, std::size_t i, const Values& active,
                                      const Declarations& declarations);

}  // namespace kiln::ir::derivatives
