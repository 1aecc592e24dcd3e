// A program as textual LLVM IR, with one function for each stage.
#pragma once

#include <cstdint>
#include <string>

#include "codegen/checks.hpp"
#include "codegen/plan.hpp"
#include "codegen/target.hpp"
#include "ir/program.hpp"

namespace kiln::codegen::cpu {

/// Works on one member, given its record. A parallel stage takes the chunks from `first` up to
/// `end`, and `local` is the launch's `local_bytes`, aligned to 64, for this call alone. A scalar
/// stage finds its totals already joined, in the first words of the partials. Only a stage with
/// checks touches `failure`. A stage that runs long calls `should_stop` now and then, and returns
/// unfinished if it says so.
using StageFunction = void (*)(const std::uint64_t* record, void* local, std::int64_t first,
                               std::int64_t end, Failure* failure, bool (*should_stop)());

/// Fills in the geometry of the plan's launches, and whether it uses AMX.
std::string emit(const ir::Program& program, const Target& target, Plan& plan);

}  // namespace kiln::codegen::cpu
