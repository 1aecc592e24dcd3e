// Masks that compare a column's index with a limit for each row. A thread works out all its columns
// of a row at once, as the bits of a word, and one instruction turns seven bits into predicates.
#pragma once

#include <optional>
#include <string>

#include "codegen/cuda/tiles/fragments.hpp"

namespace kiln::codegen::cuda::tiles {

/// The value of `mask` at `place`, as a test of one bit, if the mask has that form.
std::optional<std::string> test_column_mask(const GridPlan& plan, Fragments& fragments,
                                            ir::Value mask, Place& place);

}  // namespace kiln::codegen::cuda::tiles
