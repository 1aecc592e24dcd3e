// The part of lower_indexing that makes the operands of ir/tile_access.hpp.
#pragma once

#include <span>

#include "ir/passes/index_analysis.hpp"
#include "ir/specialization.hpp"

namespace kiln::ir {

/// One axis of an access. `extent` and `stride` are i64 scalars.
struct AxisAccess {
  Value index = no_value, extent = no_value, stride = no_value;
  /// Whether the axis is known to repeat, which gives it stride 0 and no end.
  bool repeats = false;
  /// A bool, where only the call can tell.
  Value may_repeat = no_value;
  /// For an axis that has no one stride: the i64 that stands for `index` times `stride`.
  Value offset = no_value;
};

/// `layout` says what is known about the tensor's memory.
void lower_tile_access(Kernel& kernel, const IndexAnalysis& analysis, const Op& op,
                       std::span<const AxisAccess> axes, const Specialization::Argument& layout,
                       Builder& builder);

}  // namespace kiln::ir
