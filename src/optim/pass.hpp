// A kernel's passes over the elements, as calls of the functions of _rules.kiln.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kiln/detail/code_writer.hpp"
#include "src/optim/layout.hpp"

namespace kiln::optim {

using Sums = std::vector<std::pair<const Part*, const Sum*>>;

/// Those that the pass makes, each with the part that needs it.
Sums sums_of(const Layout& layout, int pass);

/// The type in which Muon iterates.
inline const char* iteration_type(const Usage& usage) {
  return usage.has_narrow_state ? "bf16" : "f32";
}

/// The body of an `Iteration`'s kernel.
void write_iteration(const Layout& layout, const Part& part, detail::CodeWriter& out);

/// Passes count from 1. The one after the last that makes sums is the update, which alone writes.
void write_passes(const Layout& layout, int first, int last, detail::CodeWriter& out);

}  // namespace kiln::optim
