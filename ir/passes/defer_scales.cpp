#include <cmath>
#include <map>
#include <set>

#include "ir/builder.hpp"
#include "ir/passes/definitions.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

/// A value that equals tile * factor - shift.
struct Scaled {
  Value tile = no_value, factor = no_value, shift = no_value;
};

class Deferrer {
 public:
  explicit Deferrer(Kernel& kernel) : kernel_(kernel), definitions_(kernel) {}

  /// The operations that this leaves unused are dead code afterwards.
  bool expand(const Op& op, Builder& builder) {
    if (op.code == Opcode::require) note_positive(op.operands[0]);
    if (op.results.size() != 1 || kernel_.dtype(op.result()) != DType::f32) return false;
    const std::vector<Value>& in = op.operands;
    switch (op.code) {
      case Opcode::multiply:
        return multiply(op, in[0], in[1], builder) || multiply(op, in[1], in[0], builder);
      case Opcode::select:
        if (const Scaled* x = unshifted(in[1]); x != nullptr && is_infinite(in[2])) {
          scaled_[op.result()] = {builder.apply(Opcode::select, {in[0], x->tile, in[2]}),
                                  x->factor};
        }
        return false;
      case Opcode::subtract:
        if (const Scaled* x = unshifted(in[0]); x != nullptr && kernel_.shape(in[1]).columns == 1) {
          scaled_[op.result()] = {x->tile, x->factor, in[1]};
        }
        return false;
      case Opcode::add:
        if (const Scaled* x = unshifted(in[0])) return fuse(op, *x, no_value, in[1], builder);
        return false;
      case Opcode::fma:
        if (const Scaled* x = unshifted(in[0]); x != nullptr && is_positive(in[1]))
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

  [[nodiscard]] const Scaled* unshifted(Value value) const {
    const auto found = scaled_.find(value);
    return found != scaled_.end() && found->second.shift == no_value ? &found->second : nullptr;
  }

  bool multiply(const Op& op, Value tile, Value factor, Builder& builder) {
    if (kernel_.shape(tile).columns == 1 || !is_positive(factor)) return false;
    const auto found = scaled_.find(tile);
    if (found == scaled_.end() || found->second.shift == no_value) {
      scaled_[op.result()] = {tile, factor};
      return false;
    }
    const Scaled& x = found->second;
    const Value shift =
        builder.apply(Opcode::negate, {builder.apply(Opcode::multiply, {x.shift, factor})});
    return fuse(op, x, factor, shift, builder);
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
    const Scaled* x = unshifted(op.operands[0]);
    if (x == nullptr) return false;
    const Value maximum = builder.add(Opcode::row_max, DType::f32, {x->tile}).result();
    kernel_.values[maximum].shape = kernel_.shape(op.result());
    builder.apply(Opcode::multiply, {maximum, x->factor});
    builder.rename_last(op.result());
    return true;
  }

  Kernel& kernel_;
  Definitions definitions_;
  std::set<Value> required_, positive_;
  std::map<Value, Scaled> scaled_;
};

}  // namespace

Kernel defer_scales(Kernel kernel) {
  Deferrer deferrer(kernel);
  rewrite(kernel, kernel.body,
          [&](const Op& op, Builder& builder) { return deferrer.expand(op, builder); });
  return kernel;
}

}  // namespace kiln::ir
