// The passes, in the order in which pipeline.cpp runs them.
#pragma once

#include "ir/kernel.hpp"
#include "ir/program.hpp"
#include "ir/specialization.hpp"

namespace kiln::ir {

/// Replaces type variables, constants and `present` by what the call fixes, and loads the scalars
/// that live on the device. Every later pass needs this one.
Kernel specialize(Kernel kernel, const Specialization& specialization);

/// Gives each value of a grid its shape, makes what loops and branches pass on agree in shape, and
/// reads the schedule. Needs constants folded. Throws CompileError for shapes that do not fit.
Kernel infer_shapes(Kernel kernel);

/// Drops `print` and `assert`, and any `require` on a scalar that only the device can read.
Kernel remove_debugging(Kernel kernel);

/// Leaves each grid one index, from which its body works out the others.
Kernel flatten_grids(Kernel kernel);

/// Skips each `select` by `row_max(x) > bound` while no row has such a rise, as in most steps of an
/// online softmax. `any_above(x, factor, bound)` tells whether some place has x * factor > bound,
/// for a positive factor. Each warp may answer it for its own rows, so this pass is for GPUs.
Kernel guard_rises(Kernel kernel);

/// Carries a positive scalar factor of a tile past masks and row maxima, into the multiply-add that
/// uses the tile, where it costs nothing. This rounds differently, so it is only for tiles computed
/// from a `dot`, whose last bits differ between targets anyway.
Kernel defer_scales(Kernel kernel);

/// Skips a `select` by a comparison of index tiles wherever their ranges show that it holds
/// throughout, so that a mask costs only at a tile's edge.
Kernel guard_masks(Kernel kernel);

/// Turns each load and store into a stream access, or into a read or write with an offset and a
/// bounds check.
Kernel lower_indexing(Kernel kernel, const Specialization& specialization);

/// Divides a 32-bit integer of a stage by one that the host knows through a multiplication, whose
/// factor the host works out. A GPU has no divider, and a program starts by taking its index apart.
Kernel multiply_for_divisions(Kernel kernel);

/// Does 16-bit arithmetic in f32, so that the back ends only convert between the two.
Kernel widen_halves(Kernel kernel);

/// Folds constants and branches on them, and merges equal expressions. No float result changes.
Kernel simplify(Kernel kernel);

/// Moves out of each stage the arithmetic that is the same for all of its elements.
Kernel hoist_uniform_values(Kernel kernel);

/// Gathers the stream reads of a block at its start and the writes at its end, one of each for a
/// tensor, so that the reads are in flight together.
Kernel group_streams(Kernel kernel);

Kernel remove_dead_code(Kernel kernel);

/// Moves the tiles that only one arm of a branch uses into that arm. Needs dead code removed.
Kernel sink_into_branches(Kernel kernel);

/// Throws CompileError if a tensor that the call leaves out is still read or written.
void check_absent_tensors(const Kernel& kernel, const Specialization& specialization);

/// Needs every stage at the top level.
Program split_into_stages(Kernel kernel);

}  // namespace kiln::ir
