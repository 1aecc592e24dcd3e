// The reads of an `each` whose position one byte decides, as that in a code book is. A block can
// make all 256 beforehand, and an element then needs no 64-bit address and no test of its bounds.
#pragma once

#include <vector>

#include "ir/kernel.hpp"

namespace kiln::codegen::cuda {

struct Lookup {
  const ir::Op* read = nullptr;
  ir::Value byte = ir::no_value;
  /// From the byte, and values that the stage starts with, to the read's operands.
  std::vector<const ir::Op*> steps;
};

std::vector<Lookup> find_lookups(const ir::Kernel& kernel, const ir::Op& each);

}  // namespace kiln::codegen::cuda
