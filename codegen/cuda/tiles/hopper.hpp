// The lowering for sm_90a. One warp, the producer, runs the grid's scalar code and issues its
// staged reads by TMA. Warp groups of 64 rows, the consumers, run everything else.
#pragma once

#include <functional>
#include <string>

#include "codegen/cuda/statements.hpp"
#include "codegen/cuda/tiles/fragments.hpp"
#include "codegen/cuda/tiles/grid_plan.hpp"

namespace kiln::codegen::cuda::tiles {

/// The names of a ring's variable, and of the tensor map of a read or a write.
std::string ring_name(const GridPlan& plan, const Ring& ring);
std::string map_name(const GridPlan& plan, Box box);

/// The corner of a box as TMA takes it, innermost first, where `index_of` writes each index.
std::string corner_text(const ir::Op& box, int first_column,
                        const std::function<std::string(std::size_t axis)>& index_of);

/// A warp copies its rows to shared memory, and goes on while TMA adds them to the tensor.
void emit_bulk_add(const GridPlan& plan, const ir::Op& write, Fragments& fragments,
                   detail::CodeWriter& out);

/// The struct whose `issue` is one wgmma of this dot.
std::string step_name(const ir::Op& dot);
void declare_step(const GridPlan& plan, const ir::Op& dot, detail::CodeWriter& out);

/// Whether `op` reads a word at the start of a program, such as the length of its loop.
bool steers_program(const GridPlan& plan, const ir::Op& op);
/// Tells ptxas that a warp agrees on the word, so that what follows from it stays in uniform
/// registers.
void emit_agreed_read(const ir::Op& read, Statements& statements, detail::CodeWriter& out);

/// Whether ptxas might overwrite it, unless it seems to be written before each use.
bool may_lose_left_operand(const GridPlan& plan, const ir::Op& dot);

/// Opens the loop over a block's programs. The producer's and the consumers' go in step.
void open_programs(const GridPlan& plan, bool is_producer, Statements& statements,
                   detail::CodeWriter& out);

void emit_hopper(const GridPlan& plan, Statements& statements, detail::CodeWriter& out);

}  // namespace kiln::codegen::cuda::tiles
