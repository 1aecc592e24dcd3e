// Reverse-mode differentiation of blocks. Nothing is taped: each block is computed again, and then
// its operations are visited from the last to the first.
#pragma once

#include <map>
#include <vector>

#include "ir/derivatives/activity.hpp"
#include "ir/derivatives/copier.hpp"
#include "ir/derivatives/gradients.hpp"
#include "ir/emitter.hpp"

namespace kiln::ir::derivatives {

/// For values of the original, their gradients so far. Each has the `wide` type of its value.
using Adjoints = std::map<Value, Value>;

class Reverse {
 public:
  /// Without `gradients`, tensors are constants. `seeds` are the other values that change.
  Reverse(Kernel& kernel, Declarations& declarations, Gradients* gradients, const Block& whole,
          std::span<const Value> seeds, Setting setting);

  /// Computes the block again, and gives the adjoints of its arguments and of what it captures.
  /// `seeds` are those of its yields, or `no_value`.
  Adjoints recompute_and_sweep(const Block& block, std::span<const Value> seeds,
                               std::vector<Op>& into);
  /// For operations whose values are there already.
  Adjoints sweep(const Block& block, std::span<const Value> seeds, std::vector<Op>& into);
  /// A seed that multiplies nothing, and hides nothing.
  Value unit(Type type, Emitter& out);

 private:
  // reverse.cpp
  void reverse(const Op& op, Adjoints& adjoints, std::vector<Op>& into);
  void reverse_branch(const Op& op, std::span<const Value> seeds, Adjoints& adjoints, Emitter& out,
                      std::vector<Op>& into);
  void reverse_loop(const Op& op, std::span<const Value> seeds, Adjoints& adjoints, Emitter& out);
  Op replay_loop(const Op& op, std::span<const Value> seeds, std::span<const Opcode> combiners,
                 Adjoints& outer);
  /// Runs a `while` again.
  Value count_iterations(const Op& loop, Emitter& out);
  Op rewind_loop(const Op& op, std::span<const Value> seeds, Adjoints& outer, Emitter& out);
  void reverse_stage(const Op& op, std::span<const Value> seeds, Adjoints& adjoints, Emitter& out,
                     std::vector<Op>& into);
  Value count_ties(const Op& stage, std::size_t i, std::vector<Op>& into);
  void reverse_access(const Op& op, Value seed, Adjoints& adjoints, Emitter& out);
  /// Adds `amount` to the adjoint of `value`.
  void pass(Value value, Value amount, Adjoints& adjoints, Emitter& out);
  /// The adjoint, summed or repeated to the shape of `value`.
  Value shaped(Value adjoint, Value value, Emitter& out);
  Value zero_for(Value value, Emitter& out);

  // declared_passes.cpp
  void check_complete(const Op& call, const DeclaredPass& pass) const;
  void reverse_declared(const Op& call, const DeclaredPass& pass, Adjoints& adjoints,
                        std::vector<Op>& into);

  // rules.cpp
  void reverse_operation(const Op& op, Value adjoint, Adjoints& adjoints, Emitter& out);
  Value operand_adjoint(const Op& op, std::size_t i, Value adjoint, Emitter& out);
  Value reduction_adjoint(const Op& op, Value adjoint, Emitter& out);
  /// `adjoint * factor` or `adjoint / factor`, which is 0 where the adjoint is, whatever the
  /// factor.
  Value scaled(Value adjoint, Value factor, Emitter& out, Opcode how = Opcode::multiply);

  Kernel& kernel_;
  Declarations& declarations_;
  Gradients* gradients_;
  Values active_;
  Setting setting_;
  Copier copies_;
  const Op* stage_ = nullptr;
  Value unit_ = no_value;
  /// Adjoints that are products of factors, and so are 0 for no element that was left out.
  Values unmasked_;
};

}  // namespace kiln::ir::derivatives
