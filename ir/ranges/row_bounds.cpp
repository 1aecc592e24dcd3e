#include <algorithm>
#include <bit>
#include <unordered_map>
#include <utility>

#include "ir/ranges/intervals.hpp"
#include "ir/ranges/ranges.hpp"

namespace kiln::ir {
namespace {

class RowBounds {
 public:
  RowBounds(Kernel& kernel, const Block& function, std::vector<Op>& ops, Location where)
      : kernel_(kernel), ops_(&ops), where_(where) {
    for (std::size_t i = 0; i < function.arguments.size(); ++i)
      sources_[function.arguments[i]] = 1U << i;
  }

  void emit(const Block& block) {
    for (const Op& op : block.ops) {
      Sources sources = 0;
      for_each_use(op, [&](Value value) { sources |= sources_of(value); });
      if (std::popcount(sources) <= 1 && !has_effect(op)) {
        ops_->push_back(op);
        for (const Value result : op.results) sources_[result] = sources;
        continue;
      }
      if (op.code == Opcode::branch) {
        sources_of(op.operands[0]) == 0 ? emit_branch(op) : emit_choice(op);
      } else {
        for (const Value result : op.results) ranges_[result] = range_of(op, result);
      }
      for (const Value result : op.results) sources_[result] = mixed;
    }
  }

  /// A value that has been computed for each element is reduced when its range is first needed.
  ValueRange range_of(Value value) {
    if (const auto known = ranges_.find(value); known != ranges_.end()) return known->second;
    const Type type = kernel_.type(value);
    if (!intervals().can_bound(type)) return ranges_[value] = intervals().anything(type);
    Builder b = builder();
    const auto reduced = [&](Opcode code) {
      if (sources_of(value) == 0) return b.cast(value, DType::i64);
      const Type wide = type == DType::i32 || type == DType::boolean ? DType::i32 : DType::i64;
      return b.cast(b.apply(code, {b.cast(value, wide)}), DType::i64);
    };
    return ranges_[value] = {reduced(Opcode::row_min), reduced(Opcode::row_max)};
  }

 private:
  /// A bit for each argument that a value depends on.
  using Sources = unsigned;
  /// Those of a value that has only a range.
  static constexpr Sources mixed = ~Sources{0};

  [[nodiscard]] Sources sources_of(Value value) const {
    const auto found = sources_.find(value);
    return found == sources_.end() ? 0 : found->second;
  }

  Builder builder() { return {kernel_, *ops_, where_}; }
  Intervals intervals() { return {kernel_, builder()}; }

  ValueRange range_of(const Op& op, Value result) {
    const auto can_bound = [&](Value value) { return intervals().can_bound(kernel_.type(value)); };
    // The condition of a select is a bool, so this passes one whose arms can be bounded.
    const bool has_rule = (is_arithmetic(op.code) || op.code == Opcode::load) &&
                          can_bound(result) && std::ranges::all_of(op.operands, can_bound);
    if (!has_rule) return intervals().anything(kernel_.type(result));
    std::vector<ValueRange> operands;
    operands.reserve(op.operands.size());
    for (const Value operand : op.operands) operands.push_back(range_of(operand));
    return intervals().apply(op, operands);
  }

  /// The branch stays, since one arm may read a tensor that the call leaves out.
  void emit_branch(const Op& op) {
    Op branch{.code = op.code, .operands = op.operands, .location = op.location};
    for (const Block& arm : op.blocks) {
      Block& bounded = branch.blocks.emplace_back();
      RowBounds inner = *this;
      inner.ops_ = &bounded.ops;
      inner.emit(arm);
      for (const Value yielded : arm.yields) {
        const auto [low, high] = inner.range_of(yielded);
        bounded.yields.insert(bounded.yields.end(), {low, high});
      }
    }
    for (const Value result : op.results) {
      const ValueRange range{kernel_.new_value(DType::i64), kernel_.new_value(DType::i64)};
      branch.results.insert(branch.results.end(), {range.low, range.high});
      ranges_[result] = range;
    }
    ops_->push_back(std::move(branch));
  }

  /// Elements take different arms, which therefore hold only arithmetic.
  void emit_choice(const Op& op) {
    for (const Block& arm : op.blocks) emit(arm);
    const ValueRange condition = range_of(op.operands[0]);
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      const ValueRange first = range_of(op.blocks[0].yields[i]);
      const ValueRange second = range_of(op.blocks[1].yields[i]);
      ranges_[op.results[i]] = intervals().choose(condition, first, second);
    }
  }

  Kernel& kernel_;
  std::vector<Op>* ops_;
  Location where_;
  std::unordered_map<Value, Sources> sources_;
  std::unordered_map<Value, ValueRange> ranges_;
};

}  // namespace

ValueRange emit_row_bounds(Kernel& kernel, const Block& function, std::vector<Op>& ops,
                           Location where) {
  RowBounds bounds(kernel, function, ops, where);
  bounds.emit(function);
  const Value result = function.yields.front();
  const ValueRange range = bounds.range_of(result);
  Builder builder(kernel, ops, where);
  const Type type = kernel.type(result) == DType::boolean ? DType::boolean : DType::i64;
  return {builder.cast(range.low, type), builder.cast(range.high, type)};
}

}  // namespace kiln::ir
