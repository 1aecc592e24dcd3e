#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

/// Adds `Node`, `make_node`, `compose` and `library_text`, on which kiln.optim rests.
void define_rules(nanobind::module_& core);

}  // namespace kiln::python
