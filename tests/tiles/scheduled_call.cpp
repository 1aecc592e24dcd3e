#include "tests/tiles/scheduled_call.hpp"

#include <utility>

#include "codegen/cuda/schedule/schedule.hpp"
#include "ir/passes/pipeline.hpp"
#include "src/runtime/compiler.hpp"
#include "src/runtime/interpret.hpp"
#include "src/runtime/loaded_kernel.hpp"
#include "tests/tiles/harness.hpp"

namespace kiln::test {
namespace {

signature::Call bound_call(const Kernel& kernel, const PlacedCall& placed) {
  signature::Call bound;
  runtime::Access::of(kernel).signature().bind(placed.arguments(), signature::Purpose::run, bound);
  return bound;
}

}  // namespace

ScheduledCall::ScheduledCall(Kernel kernel, const Call& call, std::string_view target)
    : kernel_(std::move(kernel)), call_(call) {
  const Options options;
  const runtime::Compilation compilation = runtime::Compiler(options).aim(
      runtime::Access::of(kernel_).ir(),
      bound_call(kernel_, PlacedCall(call, Device::cpu())).specialization(0),
      codegen::Target::parse(target));
  program_ = ir::lower(compilation.kernel, compilation.specialization);
  for (const ir::Stage& stage : program_.stages) {
    if (stage.is_grid()) grids_.push_back(codegen::cuda::schedule(program_, stage));
  }
}

Arrays ScheduledCall::run_as(std::span<const Grid> edited, const Gpu& gpu) const {
  const PlacedCall placed(call_, Device::cpu());
  codegen::cuda::interpret(
      program_, edited,
      runtime::bind_on_host(runtime::Access::of(kernel_).ir(), bound_call(kernel_, placed)), gpu);
  return placed.outputs();
}

}  // namespace kiln::test
