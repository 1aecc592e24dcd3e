// The tensors of a derived kernel that hold gradients: its parameters `grad_x`, and the scratch in
// which those of inputs and of scratch are summed.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "ir/derivatives/declarations.hpp"
#include "ir/emitter.hpp"

namespace kiln::ir::derivatives {

class Gradients {
 public:
  /// Adds to a kernel that has only its parameters so far: `grad_x` for each float tensor `x`, and
  /// `deterministic`.
  explicit Gradients(Kernel& kernel);

  [[nodiscard]] Value deterministic() const { return deterministic_; }
  [[nodiscard]] bool has(int tensor) const;
  /// Whether this call wants the tensor's gradient, or `no_value` if every call does.
  Value is_wanted(int tensor, Emitter& out) const;
  /// Parameters from `end` on have no gradient, until this is called again.
  void limit_to(std::optional<int> end) { end_ = end; }
  /// Scratch with the shape of a tensor, declared in `out`.
  int new_scratch(int like, Type type, std::string_view prefix, Emitter& out);

  /// Notes which tensors are read, and refuses those whose gradient cannot be told.
  void survey(const Block& forward, const Declarations& declarations);

  /// For a load. The last of `indices` may be its mask.
  void add(int tensor, std::vector<Value> indices, bool is_masked, Value amount, Setting setting,
           Emitter& out);
  /// The adjoint of what a store writes, or `no_value` if nothing depends on that.
  Value of_stored(const Op& store, std::vector<Value> indices, Emitter& out);
  [[nodiscard]] bool is_stored_by_block(const Op& store) const {
    return stored_by_block_.contains(&store);
  }
  /// Stands for a stage's own element of a [*n] tensor, however often that is loaded.
  Value element_of(int tensor);
  /// Does nothing, and returns false, unless `element` is one of those.
  /// `is_whole` says that the amount is all that its stage adds.
  bool add_to_element(Value element, Value index, Value amount, bool is_whole, Emitter& out);
  /// The tensors that `add` has been called for since the last time.
  std::set<int> take_reached() { return std::exchange(reached_, {}); }
  /// A 0-d tensor that starts from 0.
  int new_total(Type type, Location where);
  /// Scratch in which a declared pass finds or leaves the tensor's gradient.
  int new_link(int tensor);
  /// Moves the gradient into the link before `body`, or out of it at its end. Where it can, it has
  /// the body use the kernel's own parameter.
  void connect(const DeclaredPass& pass, const DeclaredPass::Link& link, Emitter& before,
               std::vector<Op>& body);

  /// What comes before the reverse sweep and after it, once that is known.
  void open(Emitter& out);
  void close(Emitter& out);
  /// The scratch that stages add to atomically, each with the tensor that it is the gradient of.
  [[nodiscard]] const std::map<int, int>& accumulators() const { return accumulators_; }
  void count_as_accumulator(int scratch) { accumulators_[scratch] = scratch; }
  /// How many parameters the kernel had.
  [[nodiscard]] int primal_parameters() const { return primal_parameters_; }

 private:
  int add_parameter(Parameter parameter);
  void declare_gradient(int tensor);
  int sums_of(int tensor);
  [[nodiscard]] bool is_input(int tensor) const;
  /// Whether its one reader can store its gradient, with no sum.
  [[nodiscard]] bool is_stored_directly(int tensor) const;

  Kernel& kernel_;
  int primal_parameters_;
  Value deterministic_ = no_value;
  std::map<int, int> parameters_, sums_, accumulators_;
  std::optional<int> end_;
  std::map<Value, int> elements_;
  /// For each tensor, how many stages, declared passes and statements outside stages read it.
  std::map<int, int> readers_;
  const DeclaredPass* first_pass_ = nullptr;
  std::set<int> reached_, stored_directly_;
  std::set<const Op*> stored_by_block_;
  /// Declares all this scratch, and clears the totals.
  std::vector<Op> prologue_;
};

}  // namespace kiln::ir::derivatives
