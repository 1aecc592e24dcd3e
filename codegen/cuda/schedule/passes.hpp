// The passes that schedule a grid, in the order in which schedule.cpp runs them. Each takes IR and
// gives IR, in the terms of grid.hpp.
#pragma once

#include "codegen/cuda/schedule/grid.hpp"

namespace kiln::codegen::cuda {

/// Chooses the number of warps, and for each dot an instruction, a layout and an orientation. A
/// dot's factors lose their transposes, and the masks that make them TF32. 8-bit floats that no
/// instruction takes are widened. Tiles that are no function of the indices go to registers.
Grid select_instructions(Grid grid);

/// Finds the dots that would make longer sums than their instruction keeps accurate. The addition
/// that each then needs also takes in the `fma` that scales its product.
Grid promote_sums(Grid grid);

/// Changes nothing, but tells the author of slow ways to say a thing that no later pass can mend.
Grid remark_on_spellings(Grid grid);

/// Gives a buffer to each load that feeds a dot, and turns it into a copy. Decides whether producer
/// warps make the copies, and shares with them the scalars that only tiles can tell.
Grid stage_loads(Grid grid);

/// Gives each tile in registers a layout. Layouts spread from the dots, along the largest tiles
/// first.
Grid assign_layouts(Grid grid);

/// A store in place stands between barriers. It needs none where each thread overwrites only what
/// it has read itself.
Grid drop_private_barriers(Grid grid);

/// Turns a gather into shuffles, if its indices are known here and no element leaves its warp. Any
/// other goes through shared memory.
Grid shuffle_gathers(Grid grid);

/// Works a dot's factor out before a loop that does not change it.
Grid hoist_factors(Grid grid);

/// Brings each operand into the layout or the buffer that its user needs, and splits each reduction
/// into a thread's part and a `combine`. Factors from before a loop wait in shared memory, if they
/// would take many registers.
Grid convert_layouts(Grid grid);

/// Where a loop only scales a total and adds sums to it, threads keep partial totals, and combine
/// them once, after the loop.
Grid defer_reductions(Grid grid);

/// In a loop, lets a warp skip work that changes none of its rows: a costly `select` by rows that
/// chooses none, and the scaling of an accumulator by factors that are all 1.
Grid skip_idle_rows(Grid grid);

/// Sends the boxes that are stored or added from an accumulator through shared memory, and TMA.
Grid store_by_tma(Grid grid);

/// Moves arithmetic that serves one operation next to it, and so each wait as late as it can go.
/// Dots that add to each other's results come together, so that none waits for the one before.
Grid sink_to_users(Grid grid);

/// Puts a `wait` before the first reader of each slot, and a `release` after the last.
Grid place_waits(Grid grid);

/// Gives each role its own copy of the program, with only its own work in it. Blocks take programs
/// from a counter if those differ in their dots.
Grid specialize_warps(Grid grid);

/// Runs neighbouring programs in clusters of two blocks. Each loader also works out where its
/// partner copies from, and where the two agree, each fetches half of the tile for both. So it
/// takes no analysis of how programs are mapped to tiles.
Grid multicast_loads(Grid grid);

/// Runs a loop's last dot an iteration late, right behind the first, and so beside the arithmetic
/// between the two. With `ping_pong`, warp groups take turns to issue that pair.
Grid delay_dots(Grid grid);

/// Tensor cores truncate each term at the last bit of the sum that it joins, so 2^20 like terms
/// come out 1% short. A loop that accumulates is cut into laps. Before a lap, `set_aside` moves a
/// sum that has grown long to local memory, where `scale_aside` follows its rescaling, and
/// `add_aside` adds it back at the end.
Grid split_long_sums(Grid grid);

/// Gives a loop of dots two copies, if it branches over a tile by a condition that it never
/// changes.
Grid unswitch_loops(Grid grid);

/// Without a producer, makes each loop start the copies of a later iteration before it computes.
Grid prefetch_loads(Grid grid);

/// Starts each asynchronous dot where it stands, and waits for it where its result is first used,
/// or in a loop that only accumulates, an iteration later. Releases follow the waits.
Grid start_dots(Grid grid);

/// Buffers that are never live together share memory.
Grid allocate_shared_memory(Grid grid);

/// Turns the acquires and waits of buffers that are no rings into barriers. Their releases stay, to
/// mark the end of a slot's life.
Grid place_barriers(Grid grid);

/// Throws InternalError unless each operand is where its operation expects it.
void verify(const Grid& grid);

}  // namespace kiln::codegen::cuda
