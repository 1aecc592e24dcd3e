#pragma once

#include <map>
#include <string>

#include "kiln/argument.hpp"
#include "tests/tiles/array.hpp"

namespace kiln::test {

using Arrays = std::map<std::string, Array>;

/// A call that is on no device yet.
struct Call {
  /// The name of a kernel of the library, or a kernel's text. If that derives a kernel `g`, the
  /// call is of that.
  std::string kernel;
  Arrays inputs;
  /// With the values that they hold before the call.
  Arrays outputs;
  std::map<std::string, Value> scalars;
  /// For the oracle: the live blocks, and their size, from which `block_groups` was prepared.
  Array blocks;
  std::int64_t block = 0;
};

}  // namespace kiln::test
