#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "ir/builder.hpp"
#include "ir/passes/definitions.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

/// A value that equals tile * factor.
struct Scaled {
  Value tile = no_value, factor = no_value;
};

class Deferrer {
 public:
  explicit Deferrer(Kernel& kernel) : kernel_(kernel), definitions_(kernel) {}

  /// The operations that this leaves unused are dead code afterwards.
  bool expand(Op& op, Builder& builder) {
    if (op.code == Opcode::require) note_positive(op.operands[0]);
    note_products(op);
    if (op.code == Opcode::any_above) {
      if (const Scaled* x = scaled(op.operands[0]))
        op.operands = {x->tile, x->factor, op.operands[2]};
    }
    if (op.results.size() != 1 || kernel_.dtype(op.result()) != DType::f32) return false;
    const std::vector<Value>& in = op.operands;
    switch (op.code) {
      case Opcode::multiply:
        note_scaled(op, in[0], in[1]);
        note_scaled(op, in[1], in[0]);
        return false;
      case Opcode::select:
        if (const Scaled* x = scaled(in[1]); x != nullptr && is_infinite(in[2])) {
          scaled_[op.result()] = {builder.apply(Opcode::select, {in[0], x->tile, in[2]}),
                                  x->factor};
        }
        return false;
      case Opcode::add:
        if (const Scaled* x = scaled(in[0])) return fuse(op, *x, no_value, in[1], builder);
        return false;
      case Opcode::fma:
        if (const Scaled* x = scaled(in[0]); x != nullptr && is_positive(in[1]))
          return fuse(op, *x, in[1], in[2], builder);
        return false;
      case Opcode::row_max: return take_maximum(op, builder);
      default: return false;
    }
  }

 private:
  /// A conjunction may be long and share its parts, so this neither recurses nor visits one twice.
  void note_positive(Value condition) {
    for (std::vector pending{condition}; !pending.empty();) {
      const Value part = pending.back();
      pending.pop_back();
      if (!required_.insert(part).second) continue;
      const auto& [code, operands, literal] = definitions_[part];
      if (code == Opcode::logical_and) {
        pending.insert(pending.end(), operands.begin(), operands.end());
      } else if (code == Opcode::greater) {
        const std::optional<Scalar> bound = definitions_.constant(operands[1]);
        if (bound && bound->to_double() >= 0) positive_.insert(operands[0]);
      }
    }
  }

  [[nodiscard]] bool is_positive(Value value) const {
    const std::optional<Scalar> constant = definitions_.constant(value);
    return constant ? constant->to_double() > 0 : positive_.contains(value);
  }

  [[nodiscard]] bool is_infinite(Value value) const {
    const std::optional<Scalar> constant = definitions_.constant(value);
    return constant && std::isinf(constant->to_double());
  }

  [[nodiscard]] const Scaled* scaled(Value value) const {
    const auto found = scaled_.find(value);
    return found == scaled_.end() ? nullptr : &found->second;
  }

  void note_products(const Op& op) {
    const auto is_from_dot = [&](Value value) { return from_dot_.contains(value); };
    if (op.code == Opcode::dot ||
        (is_arithmetic(op.code) && std::ranges::any_of(op.operands, is_from_dot))) {
      from_dot_.insert(op.result());
    }
  }

  void note_scaled(const Op& op, Value tile, Value factor) {
    if (from_dot_.contains(tile) && kernel_.shape(tile).columns > 1 && is_positive(factor)) {
      scaled_[op.result()] = {tile, factor};
    }
  }

  /// Replaces `op` by x.tile * (x.factor * factor) + addend. `factor` may be no_value, for 1.
  static bool fuse(const Op& op, const Scaled& x, Value factor, Value addend, Builder& builder) {
    const Value joint =
        factor == no_value ? x.factor : builder.apply(Opcode::multiply, {x.factor, factor});
    builder.apply(Opcode::fma, {x.tile, joint, addend});
    builder.rename_last(op.result());
    return true;
  }

  bool take_maximum(const Op& op, Builder& builder) {
    const Scaled* x = scaled(op.operands[0]);
    if (x == nullptr) return false;
    const Value maximum = builder.add(Opcode::row_max, DType::f32, {x->tile}).result();
    kernel_.values[maximum].shape = kernel_.shape(op.result());
    builder.apply(Opcode::multiply, {maximum, x->factor});
    builder.rename_last(op.result());
    return true;
  }

  Kernel& kernel_;
  Definitions definitions_;
  std::set<Value> required_, positive_, from_dot_;
  std::map<Value, Scaled> scaled_;
};

}  // namespace

Kernel defer_scales(Kernel kernel) {
  Deferrer deferrer(kernel);
  rewrite(kernel, kernel.body,
          [&](Op& op, Builder& builder) { return deferrer.expand(op, builder); });
  return kernel;
}

}  // namespace kiln::ir
