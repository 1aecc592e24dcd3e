// A cache entry, loaded and ready to launch.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cache/entry.hpp"
#include "codegen/plan.hpp"
#include "ir/evaluate.hpp"
#include "src/runtime/device.hpp"

namespace kiln::runtime {

class Binary {
 public:
  /// It serves every device of the same target. Throws Error if the entry does not load here.
  Binary(const cache::Entry& entry, int strided_rank, const OpenDevice& device,
         std::vector<std::string> warnings);

  [[nodiscard]] const codegen::Plan& plan() const { return plan_; }
  /// No other binary of the process has had this number.
  [[nodiscard]] std::uint64_t serial() const { return serial_; }
  [[nodiscard]] bool needs_workspace() const { return needs_workspace_; }
  /// What it was compiled for. A bundle's fallback has more axes than the call that it serves.
  [[nodiscard]] int strided_rank() const { return strided_rank_; }

  /// The remarks on its grids that a call says unasked.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }
  /// Whether some launch has a `require`.
  [[nodiscard]] bool has_checks() const;

  /// One for each launch of the plan.
  [[nodiscard]] std::vector<LoadedFunction> functions(Device device) const;

  /// Runs the host program on `registers`, which hold its inputs. Returns the message of the
  /// first `require` that fails, if one does.
  [[nodiscard]] std::optional<std::string> compute(std::uint64_t* registers) const;

 private:
  codegen::Plan plan_;
  std::uint64_t serial_;
  bool needs_workspace_;
  int strided_rank_;
  std::vector<ir::Evaluator> evaluators_;
  std::unique_ptr<LoadedCode> code_;
  std::vector<std::string> warnings_;
};

}  // namespace kiln::runtime
