// A kernel's passes over the elements, as calls of the functions of _rules.kiln.
#pragma once

#include <string>

#include "kiln/detail/code_writer.hpp"
#include "src/optim/layout.hpp"

namespace kiln::optim {

/// Passes count from 1. The one after the last that makes sums is the update, which alone writes.
void write_passes(const Layout& layout, int first, int last, detail::CodeWriter& out);

}  // namespace kiln::optim
