#include "ir/passes/pipeline.hpp"

#include "ir/passes/passes.hpp"
#include "ir/verify.hpp"

namespace kiln::ir {

Kernel with_shapes(Kernel kernel, const Specialization& specialization) {
  return infer_shapes(simplify(specialize(std::move(kernel), specialization)));
}

Program lower(Kernel kernel, const Specialization& specialization, const Observer& observe) {
  const auto reached = [&](std::string_view step) {
    verify(kernel);
    if (observe) observe(step, kernel);
  };
  kernel = specialize(std::move(kernel), specialization);
  reached("specialized");

  if (kernel.is_tiled()) {
    kernel = infer_shapes(simplify(std::move(kernel)));
    reached("shaped");
  }

  kernel = remove_debugging(std::move(kernel));
  if (kernel.is_tiled()) {
    kernel = flatten_grids(std::move(kernel));
    if (specialization.sm != 0) kernel = guard_rises(std::move(kernel));
    kernel = defer_scales(std::move(kernel));
    kernel = guard_masks(std::move(kernel));
  }
  kernel = lower_indexing(std::move(kernel), specialization);
  kernel = multiply_for_divisions(std::move(kernel));
  kernel = widen_halves(std::move(kernel));
  reached("lowered");

  kernel = simplify(std::move(kernel));
  kernel = hoist_uniform_values(std::move(kernel));
  kernel = group_streams(std::move(kernel));
  kernel = simplify(std::move(kernel));
  kernel = remove_dead_code(std::move(kernel));
  if (kernel.is_tiled()) kernel = sink_into_branches(std::move(kernel));
  check_absent_tensors(kernel, specialization);
  reached("optimized");

  Program program = split_into_stages(std::move(kernel));
  program.is_list = specialization.is_list;
  program.sm = specialization.sm;
  program.shared_bytes = specialization.shared_bytes;
  return program;
}

}  // namespace kiln::ir
