#include "ir/passes/pipeline.hpp"

#include <algorithm>

#include "ir/passes/passes.hpp"
#include "ir/verify.hpp"

namespace kiln::ir {
namespace {

Kernel tidy(Kernel kernel) { return remove_dead_code(simplify(std::move(kernel))); }

Kernel shaped(Kernel kernel) {
  return infer_shapes(answer_shape_queries(simplify(std::move(kernel))));
}

}  // namespace

Kernel with_shapes(Kernel kernel, const Specialization& specialization) {
  return shaped(unroll_stages(specialize(std::move(kernel), specialization)));
}

Program lower(Kernel kernel, const Specialization& specialization, const Observer& observe) {
  const auto reached = [&](std::string_view step) {
    verify(kernel);
    verify_shapes(kernel);
    if (observe) observe(step, kernel);
  };
  const bool is_unrolled = std::ranges::any_of(
      kernel.body.ops, [](const Op& op) { return contains(op, repeats_stages); });
  kernel = unroll_stages(specialize(std::move(kernel), specialization));
  reached("specialized");

  if (kernel.is_tiled()) {
    kernel = exchange_axes(shaped(std::move(kernel)), specialization);
    reached("shaped");
  }

  kernel = widen_halves(remove_debugging(expand_member_reductions(std::move(kernel))));
  if (kernel.is_tiled()) {
    kernel = tidy(choose_approximations(tidy(std::move(kernel)), specialization.sm != 0));
    kernel = expand_scatters(guard_while_loops(std::move(kernel)), specialization);
    kernel = tidy(expose_indices(std::move(kernel)));
    kernel = tidy(canonicalize(std::move(kernel), specialization));
    // Before ranges are used, so that no `require` changes how anything is rounded.
    kernel = tidy(reassociate(tidy(fold_factors(std::move(kernel)))));
    kernel = tidy(expose_indices(tidy(narrow_loops(std::move(kernel), specialization))));
    kernel = tidy(simplify_indices(std::move(kernel), specialization));
    kernel = tidy(drop_clamps(std::move(kernel), specialization));
    kernel = hoist_reductions(tidy(canonicalize(std::move(kernel), specialization)));
    reached("canonical");
    kernel = guard_masks(combine_atomics(std::move(kernel), specialization), specialization);
  }
  kernel = lower_indexing(std::move(kernel), specialization);
  if (kernel.is_tiled()) kernel = flatten_grids(std::move(kernel));
  kernel = multiply_for_divisions(std::move(kernel));
  reached("lowered");

  kernel = simplify(std::move(kernel));
  kernel = hoist_uniform_values(std::move(kernel));
  kernel = group_streams(std::move(kernel));
  kernel = tidy(std::move(kernel));
  if (kernel.is_tiled()) kernel = sink_into_branches(std::move(kernel));
  check_absent_tensors(kernel, specialization);
  reached("optimized");

  Program program = split_into_stages(std::move(kernel));
  if (is_unrolled) program = share_repeated_stages(std::move(program));
  program.is_list = specialization.is_list;
  program.sm = specialization.sm;
  program.shared_bytes = specialization.shared_bytes;
  return program;
}

}  // namespace kiln::ir
