#pragma once

#include <string>

#include "codegen/cpu/llvm.hpp"
#include "codegen/cuda/nvrtc.hpp"
#include "codegen/target.hpp"
#include "kiln/error.hpp"

namespace kiln::test {

/// Why this machine cannot compile for the target, or nothing if it can.
inline std::string why_no_compiler(const codegen::Target& target) {
  try {
    if (target.kind == codegen::Target::Kind::cpu) {
      codegen::Llvm::open({});
    } else {
      codegen::Nvrtc::open({}, 0);
    }
  } catch (const CompileError& error) {
    return error.what();
  }
  return {};
}

inline std::string why_no_nvrtc() { return why_no_compiler(codegen::Target::for_gpu(8, 6)); }

}  // namespace kiln::test
