// Runs a call through the interpreter of scheduled IR.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "codegen/cuda/interpreter/interpreter.hpp"
#include "kiln/kiln.hpp"
#include "tests/tiles/call.hpp"

namespace kiln::test {

/// A call's kernel, lowered and scheduled for a GPU such as "sm_90a". It borrows `call`.
class ScheduledCall {
 public:
  using Grid = codegen::cuda::Grid;
  using Gpu = codegen::cuda::SimulatedGpu;

  ScheduledCall(Kernel kernel, const Call& call, std::string_view target);
  ScheduledCall(const ScheduledCall&) = delete;
  ScheduledCall& operator=(const ScheduledCall&) = delete;

  [[nodiscard]] const ir::Program& program() const { return program_; }
  [[nodiscard]] const std::vector<Grid>& grids() const { return grids_; }
  [[nodiscard]] Arrays run(const Gpu& gpu = {}) const { return run_as(grids_, gpu); }
  /// The same with edited copies of the grids.
  [[nodiscard]] Arrays run_as(std::span<const Grid> edited, const Gpu& gpu = {}) const;

 private:
  Kernel kernel_;
  const Call& call_;
  ir::Program program_;
  std::vector<Grid> grids_;
};

}  // namespace kiln::test
