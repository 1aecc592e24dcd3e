// The classes of layout that a key tells apart.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ir/kernel.hpp"
#include "src/signature/call.hpp"

namespace kiln::signature {

/// For each parameter, whether the columns of some tile run along one of its last two axes, or the
/// rows of a tile that has columns run along its last. Only then is its layout worth a place in the
/// key.
std::vector<bool> tensors_with_tile_columns(const ir::Kernel& kernel);

/// Whether its key can tell a column-major tensor from a strided one.
bool may_be_transposed(const ir::Parameter& parameter);

/// A tensor counts as aligned only if TMA can describe it, so all its extents then fit an i32.
void classify_layout(const ir::Parameter& parameter, const Tensor& tensor,
                     ir::Specialization::Argument& specialized);

/// Merges the axes along which all the tensors run on evenly, in any order unless `keep_order`.
/// Returns 0 if that leaves them dense. Otherwise returns Specialization::strided_rank, and
/// appends to `merged` what Call::merged describes.
int merge_axes(const ir::Kernel& kernel, std::span<const Bound> arguments, bool keep_order,
               std::vector<std::int64_t>& merged);

}  // namespace kiln::signature
