#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

/// Adds kiln/sparse.hpp to the module.
void define_sparse(nanobind::module_& core);

}  // namespace kiln::python
