// From a lowered program to a binary for one target.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "codegen/plan.hpp"
#include "codegen/report.hpp"
#include "codegen/target.hpp"
#include "ir/program.hpp"

namespace kiln::codegen {

struct Generated {
  Plan plan;
  /// CUDA C++, or LLVM IR.
  std::string source;
  /// Their locations live as long as the kernel's text.
  std::vector<GridReport> grids;
};

/// Needs no compiler.
Generated generate(const ir::Program& program, const Target& target);

/// The program as the target's back end schedules it, if it has such a step.
std::optional<std::string> scheduled_text(const ir::Program& program, const Target& target);

struct Toolchain {
  /// Each is searched for when empty.
  std::filesystem::path libnvrtc, libllvm;
  /// The driver that must load the cubin, or 0.
  int driver_version = 0;
};

struct Built {
  std::string binary;
  /// PTX or x86 assembly, if it was asked for.
  std::string assembly;
  /// Facts for people, such as the compiler's version and the most registers that a function uses.
  std::vector<std::pair<std::string, std::string>> notes;
  /// Of each function, if the compiler reports them.
  std::map<std::string, Resources> resources;
};

Built build(std::string_view source, const Target& target, const Toolchain& toolchain,
            bool want_assembly = false);

/// Builds the source, and completes the plan and the grids' reports with what the compiler found.
Built finish(Generated& generated, const Target& target, const Toolchain& toolchain);

}  // namespace kiln::codegen
