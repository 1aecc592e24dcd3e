// The passes, in the order in which pipeline.cpp runs them.
#pragma once

#include "ir/kernel.hpp"
#include "ir/program.hpp"
#include "ir/specialization.hpp"

namespace kiln::ir {

/// Replaces type variables, constants and `present` by what the call fixes, and loads the scalars
/// that live on the device. Every later pass needs this one.
Kernel specialize(Kernel kernel, const Specialization& specialization);

/// Unrolls each `for` round stages. Throws CompileError if they have too many iterations.
Kernel unroll_stages(Kernel kernel);

/// Declares and indexes each column-major tensor as it lies in memory, with its last two axes
/// exchanged. Later passes see only a transposed index.
Kernel exchange_axes(Kernel kernel, const Specialization& specialization);

/// Replaces `rows_of` and `columns_of` by constants, and folds what follows from them. Needs
/// constants folded.
Kernel answer_shape_queries(Kernel kernel);

/// Gives each value of a grid its shape, makes what loops and branches pass on agree in shape, and
/// reads the schedule. Needs constants folded. Throws CompileError for shapes that do not fit.
Kernel infer_shapes(Kernel kernel);

/// Turns each `reduce each` into block reductions and further stages, which join in the order of
/// ir/reduction.hpp. Needs stages unrolled.
Kernel expand_member_reductions(Kernel kernel);

/// Drops `print` and `assert`.
Kernel remove_debugging(Kernel kernel);

/// Does the arithmetic of narrow floats in f32, so that the back ends only convert between those
/// and f32, and from 8-bit floats to f16.
Kernel widen_halves(Kernel kernel);

/// Puts the body of each `while` of a grid under an `if` on its condition. To end the loop early
/// then changes no result, so later passes may treat it as any other loop.
Kernel guard_while_loops(Kernel kernel);

/// Turns each `scatter_add` into gathers and sums, which add in the same order in every run.
Kernel expand_scatters(Kernel kernel, const Specialization& specialization);

/// In a grid, turns each integer that a loop advances evenly into `first + i * step`. Loops and
/// branches pass on a scalar offset in place of a tile of indices that they only shift, and a
/// branch that only chooses between other such tiles becomes selects.
Kernel expose_indices(Kernel kernel);

/// Decides each `approximable` of a grid, and with `has_fast_divide` each division of a tile. They
/// may be approximate where the value comes from a 16-bit dot, or only ends as a 16-bit float.
Kernel choose_approximations(Kernel kernel, bool has_fast_divide);

/// Gives a grid's arithmetic one spelling, so that later passes need know no other: see
/// canonical_rules.hpp. Needs dead code removed.
Kernel canonicalize(Kernel kernel, const Specialization& specialization);

/// Folds a constant factor near 1, such as an exponent's log2(e), into the scale of a 16-bit dot,
/// through the differences, maxima, masks and loop variables between them. Needs canonical form.
Kernel fold_factors(Kernel kernel);

/// Moves a tile's scalar factor outward past selects, branches and, if it is visibly positive,
/// masks and row maxima, into the multiply-add that uses the tile. That rounds differently, so it
/// is only for tiles computed from a dot. Needs canonical form.
Kernel reassociate(Kernel kernel);

/// Where a loop of a grid does nothing unless a condition on its index holds, moves that condition
/// into the loop's bounds. Needs canonical form.
Kernel narrow_loops(Kernel kernel, const Specialization& specialization);

/// Uses the ranges of a grid's integers: works tiles out in i32 where they fit, divides by
/// shifting, and drops the comparisons, clamps and roundings that change nothing, and the masks
/// that only repeat a tensor's bounds. Needs canonical form.
Kernel simplify_indices(Kernel kernel, const Specialization& specialization);

/// Drops a clamp such as `rows % m` if it changes only rows or columns that are never stored,
/// because they lie outside the output. Needs canonical form.
Kernel drop_clamps(Kernel kernel, const Specialization& specialization);

/// Moves out of a loop the reductions that it does not change.
Kernel hoist_reductions(Kernel kernel);

/// Where computed indices may send all of a tile's atomic updates to one element, tests for that,
/// and then makes them one update. Failing that, it joins those at each end of the index's range.
/// Updates of one address wait for each other.
Kernel combine_atomics(Kernel kernel, const Specialization& specialization);

/// Skips a `select` by comparisons of indices wherever their ranges show that they hold throughout,
/// so that a mask costs only at a tile's edge. For a GPU, such a comparison becomes
/// `columns_below(start, limit)`: whether start + column < limit, or <= with the flag, exactly.
Kernel guard_masks(Kernel kernel, const Specialization& specialization);

/// Turns each load and store into a stream access, or into a read or write with an offset and a
/// bounds check.
Kernel lower_indexing(Kernel kernel, const Specialization& specialization);

/// Leaves each grid one index, from which its body works out the others.
Kernel flatten_grids(Kernel kernel);

/// Divides a 32-bit integer of a stage by one that the host knows through a multiplication, whose
/// factor the host works out. A GPU has no divider, and a program starts by taking its index apart.
Kernel multiply_for_divisions(Kernel kernel);

/// Folds constants and branches on them, and merges equal expressions. No float result changes.
Kernel simplify(Kernel kernel);

/// Moves out of each stage the arithmetic that is the same for all of its elements.
Kernel hoist_uniform_values(Kernel kernel);

/// Gathers the stream reads of a block at its start and the writes at its end, one of each for a
/// tensor, so that the reads are in flight together.
Kernel group_streams(Kernel kernel);

Kernel remove_dead_code(Kernel kernel);

/// Moves the tiles that only one arm of a branch uses into that arm, but into one that has a dot
/// only with `joins_dots`. Needs dead code removed.
Kernel sink_into_branches(Kernel kernel, bool joins_dots = false);

/// Throws CompileError if a tensor that the call leaves out is still read or written.
void check_absent_tensors(const Kernel& kernel, const Specialization& specialization);

/// Needs every stage at the top level.
Program split_into_stages(Kernel kernel);

/// Finds the parallel stages that repeat an earlier one on other tensors and values, as those of an
/// unrolled loop do, so that they are compiled once.
Program share_repeated_stages(Program program);

}  // namespace kiln::ir
