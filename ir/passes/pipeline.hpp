#pragma once

#include <functional>
#include <string_view>

#include "ir/program.hpp"
#include "ir/specialization.hpp"

namespace kiln::ir {

/// Is shown the kernel after each step, with the step's name.
using Observer = std::function<void(std::string_view, const Kernel&)>;

/// A tiled kernel as the interpreter needs it: specialized, since tile sizes are constants.
Kernel with_shapes(Kernel kernel, const Specialization& specialization);

/// Everything between a verified kernel and the back ends.
Program lower(Kernel kernel, const Specialization& specialization, const Observer& observe = {});

}  // namespace kiln::ir
