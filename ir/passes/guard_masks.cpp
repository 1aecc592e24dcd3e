#include <cstdlib>
#include <optional>

#include "ir/passes/index_analysis.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

class MaskGuard {
 public:
  MaskGuard(Kernel& kernel, const Specialization& specialization)
      : kernel_(kernel),
        analysis_(kernel, specialization),
        is_gpu_(specialization.sm != 0),
        has_wgmma_(specialization.has_wgmma) {}

  bool expand(Op& op, Builder& builder) {
    // An integer may be an index, which must stay a formula that any thread can work out.
    if (op.code != Opcode::select || !is_float(kernel_.dtype(op.result()))) return false;
    const Value other = op.operands[2];
    Value kept = op.operands[1];
    const Value mask = op.operands[0];
    if (!kernel_.shape(mask).is_tile()) return false;
    if (kernel_.shape(kept) != kernel_.shape(op.result())) {
      // There is no pass over a tile to skip. But a thread of a wgmma has two rows, and a limit for
      // each takes fewer registers than the comparisons would.
      if (has_wgmma_ && analysis_.is_uniformly(mask, true, builder) &&
          analysis_.is_uniformly(mask, false, builder)) {
        op.operands[0] = by_columns(mask, builder, 0);
      }
      return false;
    }
    Parts parts;
    split(mask, parts, builder, 0);
    if (parts.decided == no_value) return false;
    if (parts.rest != no_value) kept = builder.apply(Opcode::select, {parts.rest, kept, other});
    std::vector<Block> arms(2);
    arms[0].yields = {kept};
    Builder edge(kernel_, arms[1].ops, op.location);
    arms[1].yields = {edge.apply(Opcode::select, {parts.decided, kept, other})};
    Op& branch = builder.add(Opcode::branch, {parts.holds});
    branch.blocks = std::move(arms);
    branch.results = op.results;
    return true;
  }

 private:
  static constexpr int deepest = 6;
  /// The most that `columns_below` counts.
  static constexpr int widest = 1 << 16;

  /// A conjunction, as the terms that ranges can decide, whether they hold throughout, and the
  /// rest.
  struct Parts {
    Value decided = no_value, holds = no_value, rest = no_value;
  };

  void split(Value mask, Parts& parts, Builder& builder, int depth) {
    const auto also = [&](Value& all, Value one) {
      all = all == no_value ? one : builder.apply(Opcode::logical_and, {all, one});
    };
    const Definitions::Definition& made = analysis_.definitions()[mask];
    if (made.code == Opcode::logical_and && depth < deepest) {
      for (const Value term : made.operands) split(term, parts, builder, depth + 1);
    } else if (const std::optional<Value> holds = analysis_.is_uniformly(mask, true, builder)) {
      also(parts.holds, *holds);
      also(parts.decided, by_columns(mask, builder, 0));
    } else {
      also(parts.rest, mask);
    }
  }

  /// The same mask, in which a comparison that moves by one a column has become a limit for each
  /// row.
  Value by_columns(Value mask, Builder& builder, int depth) {
    const Definitions::Definition& made = analysis_.definitions()[mask];
    const std::vector<Value>& in = made.operands;
    const int columns = kernel_.shape(mask).columns;
    if (!is_gpu_ || columns == 1 || columns > widest || depth > deepest) return mask;
    if (made.code == Opcode::logical_and || made.code == Opcode::logical_or) {
      return builder.apply(made.code, {by_columns(in[0], builder, depth + 1),
                                       by_columns(in[1], builder, depth + 1)});
    }
    if ((made.code != Opcode::less && made.code != Opcode::less_equal) ||
        kernel_.dtype(in[0]) != DType::i32) {
      return mask;
    }
    const IndexFacts a = analysis_[in[0]];
    const IndexFacts b = analysis_[in[1]];
    const std::int64_t step = a.across.step - b.across.step;
    if (a.across.length != 0 || b.across.length != 0 || std::abs(step) != 1 ||
        (a.may_wrap && a.across.step != 0) || (b.may_wrap && b.across.step != 0)) {
      return mask;
    }
    // With a decreasing difference, a < b + column is the opposite of b + column <= a.
    const bool increases = step > 0;
    const Value start = analysis_.part_of(in[increases ? 0 : 1], {.column = 0}, builder);
    const Value limit = analysis_.part_of(in[increases ? 1 : 0], {.column = 0}, builder);
    const Value result =
        builder.tile(Opcode::columns_below, DType::boolean, {start, limit}, kernel_.shape(mask));
    builder.last().attributes.flag = (made.code == Opcode::less_equal) == increases;
    return increases ? result : builder.apply(Opcode::logical_not, {result});
  }

  Kernel& kernel_;
  IndexAnalysis analysis_;
  bool is_gpu_, has_wgmma_;
};

}  // namespace

Kernel guard_masks(Kernel kernel, const Specialization& specialization) {
  MaskGuard guard(kernel, specialization);
  rewrite(kernel, kernel.body, [&](Op& op, Builder& builder) { return guard.expand(op, builder); });
  return kernel;
}

}  // namespace kiln::ir
