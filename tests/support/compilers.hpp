#pragma once

#include <string>

#include "codegen/cpu/llvm.hpp"
#include "codegen/cuda/nvrtc.hpp"
#include "codegen/target.hpp"
#include "kiln/kiln.hpp"
#include "tests/support/skips.hpp"

namespace kiln::test {

/// Why this machine cannot compile for the target, or nothing if it can. Throws if
/// KILN_TEST_REQUIRE asks for the missing compiler.
inline std::string why_no_compiler(const codegen::Target& target) {
  const bool is_cpu = target.kind == codegen::Target::Kind::cpu;
  const Options options = Options::from_environment();
  try {
    if (is_cpu) {
      codegen::Llvm::open(options.libllvm);
    } else {
      codegen::Nvrtc::open(options.libnvrtc, 0);
    }
  } catch (const CompileError& error) {
    fail_if_required(is_cpu ? "llvm" : "nvrtc", error.what());
    return error.what();
  }
  return {};
}

inline std::string why_no_nvrtc() { return why_no_compiler(codegen::Target::for_gpu(8, 6)); }

}  // namespace kiln::test
