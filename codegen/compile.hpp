// From a lowered program to a binary for one target.
#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "codegen/plan.hpp"
#include "codegen/target.hpp"
#include "ir/program.hpp"

namespace kiln::codegen {

struct Generated {
  Plan plan;
  /// CUDA C++, or LLVM IR.
  std::string source;
};

/// Needs no compiler.
Generated generate(const ir::Program& program, const Target& target);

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
  /// Facts for people, such as the compiler's version and the registers used.
  std::vector<std::pair<std::string, std::string>> notes;
};

Built build(std::string_view source, const Target& target, const Toolchain& toolchain,
            bool want_assembly = false);

}  // namespace kiln::codegen
