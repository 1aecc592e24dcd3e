#include <algorithm>
#include <utility>

#include "ir/derivatives/derivatives.hpp"
#include "ir/derivatives/reverse.hpp"

namespace kiln::ir::derivatives {
namespace {

/// What the backward pass needs of the forward one: its checks, its uniform values and its scratch.
/// The outputs are given.
void keep_preparations(const Kernel& kernel, const Declarations& declarations,
                       const std::vector<Op>& ops, std::vector<Op>& into) {
  const auto is_scratch = [&](int tensor) {
    return kernel.parameters[tensor].kind == Parameter::Kind::scratch;
  };
  for (const Op& op : ops) {
    if (const DeclaredPass* pass = declarations.pass_of(op)) {
      const auto fills = [&](const auto& link) {
        return link.is_result && is_scratch(link.tensor);
      };
      if (std::ranges::any_of(pass->links, fills))
        keep_preparations(kernel, declarations, op.blocks[0].ops, into);
      continue;
    }
    const bool is_output = op.code == Opcode::store && !is_scratch(op.parameter);
    if (is_output && op.results.empty()) continue;
    if (is_output) fail(op.location, "an atomic's old value cannot be worked out again");
    if (op.code == Opcode::print || op.code == Opcode::assertion) continue;
    Op kept = op;
    for (std::size_t i = 0; i < op.blocks.size(); ++i) {
      kept.blocks[i].ops.clear();
      keep_preparations(kernel, declarations, op.blocks[i].ops, kept.blocks[i].ops);
    }
    if (op.blocks.empty() || !op.results.empty() || has_effect(kept))
      into.push_back(std::move(kept));
  }
}

/// Outputs become inputs. One of floats that nothing reads is dropped, so that a caller need not
/// keep it.
void take_outputs(Kernel& kernel, int primal_parameters) {
  std::vector<bool> is_used(kernel.parameters.size());
  walk(kernel.body, [&](const Op& op) {
    if (op.parameter >= 0) is_used[op.parameter] = true;
  });
  std::vector<int> numbers;
  std::vector<Parameter> kept;
  for (Parameter& parameter : kernel.parameters) {
    const bool is_output = std::ssize(numbers) < primal_parameters && parameter.is_written;
    const bool is_dropped =
        is_output && !is_used[numbers.size()] && is_real(kernel, parameter.type);
    numbers.push_back(is_dropped ? -1 : static_cast<int>(kept.size()));
    parameter.is_read |= is_output;
    parameter.is_written &= !is_output;
    if (!is_dropped) kept.push_back(std::move(parameter));
  }
  kernel.parameters = std::move(kept);
  walk(kernel.body, [&](Op& op) {
    if (op.parameter >= 0) op.parameter = numbers[op.parameter];
  });
  for (Input& input : kernel.inputs) {
    if (input.kind != Input::Kind::dimension) input.index = numbers[input.index];
  }
  std::erase_if(kernel.inputs, [](const Input& input) { return input.index < 0; });
}

}  // namespace

void derive_kernel(Kernel& kernel, Declarations& declarations, Gradients& gradients) {
  // A derived kernel takes no lists.
  walk(kernel.body, [](Op& op) { op.member_results.clear(); });
  gradients.survey(kernel.body, declarations);
  std::vector<Op> ops;
  keep_preparations(kernel, declarations, kernel.body.ops, ops);
  for (const Op& preparation : ops) {
    contains(preparation, [&](const Op& op) {
      if (op.is_atomic && is_real(kernel, kernel.parameters[op.parameter].type))
        gradients.count_as_accumulator(op.parameter);
      return false;
    });
  }
  std::vector<Op> backward;
  Reverse(kernel, declarations, &gradients, kernel.body, {}, Setting::uniform)
      .sweep(kernel.body, {}, backward);
  Emitter out(kernel, ops, kernel.location);
  gradients.open(out);
  std::ranges::move(backward, std::back_inserter(ops));
  gradients.close(out);
  kernel.body.ops = std::move(ops);
  make_repeatable(kernel, declarations, gradients);
  take_outputs(kernel, gradients.primal_parameters());
}

}  // namespace kiln::ir::derivatives
