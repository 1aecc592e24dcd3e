#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <optional>
#include <tuple>
#include <utility>

#include "ir/dependence.hpp"
#include "ir/evaluate.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

class Simplifier {
 public:
  explicit Simplifier(Kernel& kernel)
      : kernel_(kernel), replacements_(kernel.values.size()), constants_(kernel.values.size()) {
    if (kernel.is_tiled()) dependences_.emplace(kernel);
    std::iota(replacements_.begin(), replacements_.end(), 0);
  }

  void simplify(Block& block) {
    const std::size_t outer = introduced_.size();
    std::vector<Op> old = std::exchange(block.ops, {});
    simplify(old, block.ops);
    for (Value& yielded : block.yields) yielded = replacements_[yielded];
    for (; introduced_.size() > outer; introduced_.pop_back()) available_.erase(introduced_.back());
  }

 private:
  using Expression = std::tuple<Opcode, DType, std::uint64_t, std::vector<Value>>;

  void simplify(std::vector<Op>& ops, std::vector<Op>& kept) {
    for (Op& op : ops) {
      for (Value& operand : op.operands) operand = replacements_[operand];
      if (op.code == Opcode::branch && constants_[op.operands[0]]) {
        Block& taken = op.blocks[is(op.operands[0], 1) ? 0 : 1];
        simplify(taken.ops, kept);
        for (std::size_t i = 0; i < op.results.size(); ++i) {
          replace(op.results[i], replacements_[taken.yields[i]]);
        }
        continue;
      }
      if (op.code == Opcode::require && is(op.operands[0], 1)) continue;
      for (Block& inner : op.blocks) simplify(inner);
      const bool may_merge = is_arithmetic(op.code) || is_reduction(op.code) ||
                             is_tile_index(op.code) || op.code == Opcode::gather;
      if (!may_merge || !merge(op)) kept.push_back(std::move(op));
    }
  }

  /// Whether the result is a value that exists already.
  bool merge(Op& op) {
    fold(op);
    if (const std::optional<Value> same = identity(op); same && keeps_shape(op, *same)) {
      replace(op.result(), *same);
      return true;
    }
    if (op.code == Opcode::constant) constants_[op.result()] = op.literal.bits;
    const auto [known, is_new] = available_.try_emplace(
        {op.code, kernel_.dtype(op.result()), op.literal.bits, op.operands}, op.result());
    if (is_new) {
      introduced_.push_back(known);
    } else {
      replace(op.result(), known->second);
    }
    return !is_new;
  }

  /// A tile times 0 is a tile still. Until shapes have been inferred, a `select` on a constant has
  /// the shape of what it selects.
  [[nodiscard]] bool keeps_shape(const Op& op, Value same) const {
    if (kernel_.shape(same) != kernel_.shape(op.result())) return false;
    if (!dependences_ || (op.code == Opcode::select && constants_[op.operands[0]])) return true;
    return std::none_of(op.operands.begin(), op.operands.end(), [&](Value other) {
      return other != same && !constants_[other] && (*dependences_)[other].on(Dependence::element);
    });
  }

  void replace(Value old, Value by) {
    replacements_[old] = by;
    if (kernel_.values[by].name.empty()) kernel_.values[by].name = kernel_.values[old].name;
  }

  void fold(Op& op) const {
    if (op.operands.empty() || !is_arithmetic(op.code)) return;
    std::array<std::uint64_t, 3> bits{};
    for (std::size_t i = 0; i < op.operands.size(); ++i) {
      const std::optional<std::uint64_t>& constant = constants_[op.operands[i]];
      if (!constant) return;
      bits[i] = *constant;
    }
    const DType dtype = kernel_.dtype(op.result());
    const Evaluator evaluate = evaluator(op.code, kernel_.dtype(op.operands.back()), dtype);
    op = {.results = op.results,
          .location = op.location,
          .literal = {dtype, evaluate(bits[0], bits[1], bits[2])}};
  }

  [[nodiscard]] bool is(Value value, std::uint64_t bits) const { return constants_[value] == bits; }

  /// The operand that the result always equals. Floats have none: x + 0 changes -0.
  [[nodiscard]] std::optional<Value> identity(const Op& op) const {
    if (op.operands.empty()) return std::nullopt;
    const Value a = op.operands.front();
    const Value b = op.operands.back();
    if (op.code == Opcode::select && (constants_[a] || op.operands[1] == b)) {
      return is(a, 1) ? op.operands[1] : b;
    }
    if (op.code == Opcode::cast && kernel_.type(a) == kernel_.type(op.result())) return a;
    if (is_float(kernel_.dtype(a))) return std::nullopt;
    switch (op.code) {
      case Opcode::multiply:
      case Opcode::logical_and:
        if (is(a, 1) || is(b, 0)) return b;
        if (is(b, 1) || is(a, 0)) return a;
        break;
      case Opcode::logical_or:
        if (is(a, 0) || is(b, 1)) return b;
        if (is(b, 0) || is(a, 1)) return a;
        break;
      case Opcode::add:
        if (is(a, 0)) return b;
        [[fallthrough]];
      case Opcode::subtract:
        if (is(b, 0)) return a;
        break;
      case Opcode::divide:
        if (is(b, 1)) return a;
        break;
      default: break;
    }
    return std::nullopt;
  }

  Kernel& kernel_;
  std::optional<Dependences> dependences_;
  std::vector<Value> replacements_;
  std::vector<std::optional<std::uint64_t>> constants_;
  std::map<Expression, Value> available_;
  std::vector<std::map<Expression, Value>::iterator> introduced_;
};

}  // namespace

Kernel simplify(Kernel kernel) {
  Simplifier(kernel).simplify(kernel.body);
  return kernel;
}

}  // namespace kiln::ir
