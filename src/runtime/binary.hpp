// A cache entry, loaded and ready to launch.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cache/entry.hpp"
#include "codegen/cpu/image.hpp"
#include "codegen/plan.hpp"
#include "ir/evaluate.hpp"
#include "src/runtime/cuda/module.hpp"

namespace kiln::runtime {

class Binary {
 public:
  /// `driver` is null for the CPU. Throws Error if the entry does not load on this machine.
  Binary(const cache::Entry& entry, int strided_rank, const cuda::Driver* driver, int device);

  [[nodiscard]] const codegen::Plan& plan() const { return plan_; }
  /// No other binary of the process has had this number.
  [[nodiscard]] std::uint64_t serial() const { return serial_; }
  [[nodiscard]] bool needs_workspace() const { return needs_workspace_; }
  /// What it was compiled for. A bundle's fallback has more axes than the call that it serves.
  [[nodiscard]] int strided_rank() const { return strided_rank_; }

  /// A CUfunction or a StageFunction for each launch of the plan.
  [[nodiscard]] std::vector<void*> functions(int device) const;

  /// Runs the host program on `registers`, which hold its inputs. Returns the message of the
  /// first `require` that fails, if one does.
  [[nodiscard]] std::optional<std::string> compute(std::uint64_t* registers) const;

 private:
  codegen::Plan plan_;
  std::uint64_t serial_;
  bool needs_workspace_;
  int strided_rank_;
  std::vector<ir::Evaluator> evaluators_;
  std::optional<cuda::Module> module_;
  std::optional<codegen::Image> image_;
};

}  // namespace kiln::runtime
