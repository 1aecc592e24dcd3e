// Both back ends give a worker several elements, its lanes. This cuts the body of an `each` into
// phases: a loop over the lanes, and then an operation that needs all of them at once.
#pragma once

#include <functional>
#include <vector>

#include "ir/dependence.hpp"
#include "ir/kernel.hpp"

namespace kiln::codegen {

struct Phase {
  /// Done once, before the lanes.
  std::vector<const ir::Op*> uniform;
  std::vector<const ir::Op*> per_lane;
  /// The results of `per_lane` that something after the loop uses, and that need an array.
  std::vector<ir::Value> escaping;
  /// May be null. A branch or a loop here takes the same path for every element of the stage.
  const ir::Op* collective = nullptr;
};

std::vector<Phase> split_into_phases(const ir::Block& block, const ir::Dependences& dependences,
                                     const std::function<bool(const ir::Op&)>& is_collective);

}  // namespace kiln::codegen
