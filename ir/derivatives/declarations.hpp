// What kernel text says about derivatives, noted while it is lowered. The IR then needs no calls.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include "ir/kernel.hpp"

namespace kiln::ir::derivatives {

/// A value changes `factor` times as fast as `input`.
struct Partial {
  Value input, factor;
};

/// The backward pass that a function with stages has declared.
struct DeclaredPass {
  struct Link {
    /// Parameters of the kernel. `gradient` is scratch, which the pass reads if the function
    /// writes `tensor`, and otherwise fills.
    int tensor, gradient;
    bool is_result;
  };

  Block backward;
  std::vector<Link> links;
  /// The parameters from here on are the function's own, and those of its pass.
  int first_scratch = 0;
  /// The tensors that the function reaches by other ways than an argument that has a link.
  std::set<int> unlinked;
  /// The tensors that it backpropagates to, and for each such value a 0-d tensor with its gradient.
  std::set<int> reached;
  std::map<Value, int> totals;
};

struct Declarations {
  /// By a copy of a function's result. Its partials stand for all that the function does, and what
  /// `detach` gives has none.
  std::unordered_map<Value, std::vector<Partial>> partials;
  /// By the condition of a branch, always taken, that holds the function's own work.
  std::unordered_map<Value, DeclaredPass> passes;

  [[nodiscard]] const std::vector<Partial>* partials_of(const Op& op) const {
    const auto found = op.code == Opcode::cast ? partials.find(op.result()) : partials.end();
    return found == partials.end() ? nullptr : &found->second;
  }
  [[nodiscard]] const DeclaredPass* pass_of(const Op& op) const {
    const auto found = op.code == Opcode::branch ? passes.find(op.operands[0]) : passes.end();
    return found == passes.end() ? nullptr : &found->second;
  }
};

/// Where a gradient is worked out.
enum class Setting : std::uint8_t {
  /// Outside any stage.
  uniform,
  each,
  /// Each adjoint has the shape of its value, so what was repeated is summed.
  grid,
  /// Each element of a tile counts as a scalar of its own.
  elementwise,
};

inline bool is_real(const Kernel& kernel, Type type) {
  return reals.contains(kernel.possible_dtypes(type));
}

}  // namespace kiln::ir::derivatives
