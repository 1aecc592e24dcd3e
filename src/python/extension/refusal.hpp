#pragma once

#include <string>

namespace kiln::python {

/// Why one Python object cannot be used. `problem` finishes "argument 'x' ...", and the call that
/// catches it knows the name.
struct Refusal {
  std::string problem;
};

}  // namespace kiln::python
