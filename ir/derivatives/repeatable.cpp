// Floats round differently in each order, but integers do not. So a stage runs twice: once to find
// each element's largest term, and once to add the terms as whole multiples of a part of that.
#include <algorithm>
#include <map>
#include <utility>

#include "ir/derivatives/derivatives.hpp"

namespace kiln::ir::derivatives {
namespace {

/// A term takes up 30 bits, which leaves room for 2^33 of them. An f64 takes two such digits.
constexpr double digit = 0x1p30;

class RepeatableSums {
 public:
  RepeatableSums(Kernel& kernel, Declarations& declarations, Gradients& gradients)
      : kernel_(kernel), declarations_(declarations), gradients_(gradients) {}

  bool expand(Op& stage, Builder& builder) {
    if (!is_stage(stage)) return false;
    std::map<int, Parts> used;
    walk(stage.blocks[0], [&](const Op& op) {
      if (is_term(op)) used.emplace(op.parameter, parts_of(op.parameter));
    });
    if (used.empty()) return false;
    // The stage itself comes first, which shows that scratch it adds to must start from 0.
    std::vector<Block> arms(2);
    copy(stage, arms[0], [](const Op& /*op*/) { return true; });
    Emitter out(kernel_, arms[1].ops, stage.location);
    for (const auto& entry : used) clear(entry.first, entry.second, out);
    find_largest(stage, arms[1]);
    add_digits(stage, arms[1]);
    for (const auto& entry : used) collect(entry.first, entry.second, out);
    const Value may_vary = builder.apply(Opcode::logical_not, {gradients_.deterministic()});
    Op& choice = builder.add(Opcode::branch, {may_vary});
    choice.blocks = std::move(arms);
    choice.results = stage.results;
    return true;
  }

  /// Those of the scratch that this has added.
  std::vector<Op> take_declarations(int sums) { return std::move(declared_[sums]); }

 private:
  struct Parts {
    int largest, high, low;
  };

  [[nodiscard]] bool is_term(const Op& op) const {
    return op.is_atomic && op.combiner == Opcode::add && op.results.empty() &&
           gradients_.accumulators().contains(op.parameter);
  }

  const Parts& parts_of(int sums) {
    const auto [found, is_new] = parts_.try_emplace(sums);
    if (is_new) {
      Emitter out(kernel_, declared_[sums], kernel_.parameters[sums].location);
      found->second = {gradients_.new_scratch(sums, wide(kernel_, kernel_.parameters[sums].type),
                                              "largest", out),
                       gradients_.new_scratch(sums, DType::i64, "high", out),
                       gradients_.new_scratch(sums, DType::i64, "low", out)};
    }
    return found->second;
  }

  void if_f64(int sums, Emitter& out, const std::function<void(Emitter&)>& work) {
    Op& same = out.add(Opcode::same_type, DType::boolean);
    same.types = {kernel_.parameters[sums].type, DType::f64};
    out.when(same.result(), work);
  }

  void copy(const Op& stage, Block& into, const Copier::Filter& keeps) {
    Copier copies(kernel_, declarations_);
    copies.copy({&stage, 1}, into.ops, keeps);
    into.yields = copies[stage.results];
  }

  /// `work` gets each term's indices and value.
  template <typename Work>
  void replace_terms(Op& stage, const Work& work) {
    rewrite(kernel_, stage.blocks[0], [&](Op& op, Builder& builder) {
      if (!is_term(op)) return false;
      std::vector<Op> ops;
      Emitter out(kernel_, ops, op.location);
      work(op, std::vector(op.operands.begin(), op.operands.end() - 1),
           out.widened(op.operands.back()), out);
      for (Op& made : ops) builder.add(made.code) = std::move(made);
      return true;
    });
  }

  void clear(int sums, const Parts& parts, Emitter& out) {
    out.when(gradients_.is_wanted(gradients_.accumulators().at(sums), out), [&](Emitter& wanted) {
      wanted.for_each_element(sums, [&](Emitter& element, const std::vector<Value>& indices) {
        const Value zero = element.integer(0);
        element.store(parts.largest, indices, zero);
        element.store(parts.high, indices, zero);
        if_f64(sums, element, [&](Emitter& fine) { fine.store(parts.low, indices, zero); });
      });
    });
  }

  void find_largest(const Op& stage, Block& into) {
    copy(stage, into, [&](const Op& op) { return is_term(op); });
    replace_terms(into.ops.back(), [&](const Op& term, auto indices, Value value, Emitter& out) {
      Op& store = out.store(parts_.at(term.parameter).largest, std::move(indices),
                            out.apply(Opcode::abs, {value}), term.is_masked);
      store.is_atomic = true;
      store.combiner = Opcode::max;
    });
  }

  void add_digits(const Op& stage, Block& into) {
    copy(stage, into, [](const Op& /*op*/) { return true; });
    replace_terms(
        into.ops.back(), [&](const Op& term, const auto& indices, Value value, Emitter& out) {
          const Parts& parts = parts_.at(term.parameter);
          const Value base = out.number(digit, kernel_.type(value));
          const Value largest = out.load(parts.largest, indices, term.is_masked);
          const Value share = out.times(out.apply(Opcode::divide, {value, largest}), base);
          const Value high = out.apply(Opcode::round, {share});
          out.store(parts.high, indices, high, term.is_masked).is_atomic = true;
          if_f64(term.parameter, out, [&](Emitter& fine) {
            const Value rest = fine.times(fine.apply(Opcode::subtract, {share, high}), base);
            fine.store(parts.low, indices, fine.apply(Opcode::round, {rest}), term.is_masked)
                .is_atomic = true;
          });
        });
  }

  void collect(int sums, const Parts& parts, Emitter& out) {
    const Type type = kernel_.parameters[parts.largest].type;
    out.when(gradients_.is_wanted(gradients_.accumulators().at(sums), out), [&](Emitter& wanted) {
      wanted.for_each_element(sums, [&](Emitter& element, const std::vector<Value>& indices) {
        const auto add = [&](int digits, double weight, Emitter& at) {
          const Value share =
              at.times(at.cast(at.load(digits, indices), type), at.number(weight, type));
          const Value amount = at.times(share, at.load(parts.largest, indices));
          at.store(sums, indices,
                   at.apply(Opcode::add, {at.widened(at.load(sums, indices)), amount}));
        };
        add(parts.high, 1 / digit, element);
        if_f64(sums, element, [&](Emitter& fine) { add(parts.low, 1 / digit / digit, fine); });
      });
    });
  }

  Kernel& kernel_;
  Declarations& declarations_;
  Gradients& gradients_;
  std::map<int, Parts> parts_;
  std::map<int, std::vector<Op>> declared_;
};

}  // namespace

void make_repeatable(Kernel& kernel, Declarations& declarations, Gradients& gradients) {
  RepeatableSums sums(kernel, declarations, gradients);
  rewrite(kernel, kernel.body, [&](Op& op, Builder& builder) { return sums.expand(op, builder); });
  rewrite(kernel, kernel.body, [&](const Op& op, Builder& builder) {
    if (op.code != Opcode::scratch) return false;
    for (Op& more : sums.take_declarations(op.parameter)) builder.add(more.code) = std::move(more);
    return false;
  });
}

}  // namespace kiln::ir::derivatives
