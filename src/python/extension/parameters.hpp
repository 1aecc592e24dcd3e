#pragma once

#include <nanobind/nanobind.h>

#include "kiln/kiln.hpp"

namespace kiln::python {

/// The declared parameters, as the dicts that kiln/_core.pyi calls `Parameter`.
nanobind::list parameters_of(const Kernel& kernel);

}  // namespace kiln::python
