#include "codegen/compile.hpp"

#include "codegen/cpu/emit.hpp"
#include "codegen/cpu/llvm.hpp"
#include "codegen/cuda/emit.hpp"
#include "codegen/cuda/nvrtc.hpp"

namespace kiln::codegen {

Generated generate(const ir::Program& program, const Target& target) {
  Generated result{make_plan(program)};
  result.source = target.kind == Target::Kind::cuda ? cuda::emit(program, result.plan)
                                                    : cpu::emit(program, target, result.plan);
  return result;
}

Built build(std::string_view source, const Target& target, const Toolchain& toolchain,
            bool want_assembly) {
  if (target.kind == Target::Kind::cpu) {
    const Llvm& llvm = Llvm::open(toolchain.libllvm);
    Llvm::Output output = llvm.compile(source, target, want_assembly);
    return {std::move(output.image),
            std::move(output.assembly),
            {{"toolchain", "LLVM " + llvm.version()}}};
  }
  const Nvrtc& nvrtc = Nvrtc::open(toolchain.libnvrtc, toolchain.driver_version);
  Nvrtc::Output output = nvrtc.compile(source, target, want_assembly);
  const Resources resources = resources_in(output.log);
  return {std::move(output.cubin),
          std::move(output.ptx),
          {{"toolchain", "NVRTC " + nvrtc.version()},
           {"registers", std::to_string(resources.registers)},
           {"spill_bytes", std::to_string(resources.spill_bytes)},
           {"static_shared_bytes", std::to_string(resources.shared_bytes)},
           {"serialized_wgmma", resources.serialized ? "true" : "false"}}};
}

}  // namespace kiln::codegen
