// One pass over the elements, as statements of the kernel language.
#pragma once

#include <string>

#include "kiln/detail/code_writer.hpp"
#include "src/optim/layout.hpp"

namespace kiln::optim {

/// The type variable of a tensor of state.
std::string type_of(const Layout& layout, const State& state);

/// Passes count from 1. The one after the last that makes sums is the update, which alone writes.
///
/// A pass reads the scalars that it needs and recomputes the rules before its sums, so nothing but
/// those sums goes from one pass to the next.
void write_pass(const Layout& layout, int pass, detail::CodeWriter& out);

}  // namespace kiln::optim
