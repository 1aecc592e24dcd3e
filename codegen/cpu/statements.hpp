// Writes operations for one vector of elements. A uniform value is a scalar, and any other a
// vector; where lanes disagree about a branch or a loop, a mask says which of them take part.
#pragma once

#include <functional>
#include <span>
#include <unordered_map>

#include "codegen/cpu/function.hpp"
#include "codegen/cpu/memory.hpp"
#include "ir/dependence.hpp"
#include "ir/program.hpp"

namespace kiln::codegen::cpu {

class Statements {
 public:
  Statements(const ir::Kernel& kernel, const ir::Stage& stage, const ir::Dependences& dependences,
             Function& function, int lanes)
      : kernel_(kernel), stage_(stage), dependences_(dependences), f_(function), lanes_(lanes) {}

  [[nodiscard]] const ir::Kernel& kernel() const { return kernel_; }
  [[nodiscard]] Type type(ir::Value value) const;
  Operand get(ir::Value value) { return values_.at(value)(); }
  Operand get_vector(ir::Value value) { return f_.splat(get(value), lanes_); }
  void bind(ir::Value value, const Operand& operand);
  /// `fetch` writes the instructions that give the value, wherever it is used.
  void bind(ir::Value value, std::function<Operand()> fetch) { values_[value] = std::move(fetch); }

  /// Says which elements the following operations are for: those from `first` on, under `mask`.
  void focus(const Operand& first, const Mask& mask) {
    first_ = first;
    mask_ = mask;
  }

  void emit(const ir::Op& op);
  void emit(const ir::Block& block);

 private:
  using Variables = std::vector<Variable>;
  using LaneVisitor = std::function<void(std::span<const Operand>, const Operand& lane)>;

  [[nodiscard]] Operand within_mask(const Operand& condition);
  void emit_access(const ir::Op& op);
  void emit_atomic(const ir::Op& op);
  /// Calls `body` with the operands of `op`, as scalars, for each lane in which `condition` holds.
  void for_lanes(const ir::Op& op, const Operand& condition, const LaneVisitor& body);
  void emit_check(const ir::Op& op);
  void emit_branch(const ir::Op& op);
  void emit_loop(const ir::Op& op);
  Variables variables_for(std::span<const ir::Value> values);
  /// Runs the block for the lanes of `mask`, and puts what they yield into `targets`.
  void emit_yielding(const ir::Block& block, const Variables& targets, const Mask& mask);
  void bind_all(std::span<const ir::Value> values, const Variables& variables);

  const ir::Kernel& kernel_;
  const ir::Stage& stage_;
  const ir::Dependences& dependences_;
  Function& f_;
  int lanes_;
  std::unordered_map<ir::Value, std::function<Operand()>> values_;
  Operand first_;
  Mask mask_;
};

}  // namespace kiln::codegen::cpu
