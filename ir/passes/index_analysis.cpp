#include "ir/passes/index_analysis.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>

namespace kiln::ir {
namespace {

constexpr std::int64_t steepest = 1 << 20;
constexpr std::int64_t best_alignment = 1 << 10;
// These walk expressions as trees, which a chain of shared parts would make huge.
constexpr int deepest = 10;

}  // namespace

IndexAnalysis::IndexAnalysis(const Kernel& kernel) : kernel_(kernel), definitions_(kernel) {
  walk(kernel.body, [&](const Op& op) {
    if (op.results.size() != 1 || !op.blocks.empty()) return;
    std::optional<Facts> found = derive(op);
    if (!found) return;
    if (!kernel.shape(op.result()).is_tile()) found = {.alignment = found->alignment};
    if (found->depth > deepest ||
        std::abs(found->slope.per_row) + std::abs(found->slope.per_column) > steepest)
      return;
    facts_.emplace(op.result(), *found);
  });
}

std::optional<IndexAnalysis::Facts> IndexAnalysis::facts(Value value) const {
  if (const auto found = facts_.find(value); found != facts_.end()) return found->second;
  return kernel_.shape(value).is_tile() ? std::nullopt : std::optional(Facts{});
}

std::optional<IndexAnalysis::Facts> IndexAnalysis::derive(const Op& op) const {
  if (kernel_.dtype(op.result()) != DType::i32) return std::nullopt;
  if (op.code == Opcode::row_index) return Facts{{1, 0}, best_alignment};
  if (op.code == Opcode::column_index) return Facts{{0, 1}, best_alignment};
  if (op.code == Opcode::constant) {
    return Facts{.alignment = std::int64_t{1}
                              << std::countr_zero(op.literal.bits | best_alignment)};
  }
  if (op.operands.empty()) return std::nullopt;
  const std::optional<Facts> a = facts(op.operands.front());
  const std::optional<Facts> b = facts(op.operands.back());
  if (!a || !b) return std::nullopt;
  const int depth = std::max(a->depth, b->depth) + 1;
  const auto combine = [&](std::int64_t x, std::int64_t y, std::int64_t alignment) {
    return Facts{{x * a->slope.per_row + y * b->slope.per_row,
                  x * a->slope.per_column + y * b->slope.per_column},
                 std::min(alignment, best_alignment),
                 depth};
  };
  const auto factor = [&](Value value) {
    return static_cast<std::int64_t>(definitions_.constant(value).value_or(Scalar{}).to_integer());
  };
  switch (op.code) {
    case Opcode::transpose:
      return Facts{{a->slope.per_column, a->slope.per_row}, a->alignment, depth};
    case Opcode::add: return combine(1, 1, std::min(a->alignment, b->alignment));
    case Opcode::subtract: return combine(1, -1, std::min(a->alignment, b->alignment));
    case Opcode::multiply:
      if (kernel_.shape(op.result()).is_tile() && !definitions_.constant(op.operands[0]) &&
          !definitions_.constant(op.operands[1])) {
        return std::nullopt;
      }
      return combine(factor(op.operands[1]), factor(op.operands[0]), a->alignment * b->alignment);
    default: return std::nullopt;
  }
}

std::optional<Slope> IndexAnalysis::slope(Value value) const {
  const std::optional<Facts> found = facts(value);
  return found ? std::optional(found->slope) : std::nullopt;
}

std::int64_t IndexAnalysis::alignment(Value value) const {
  return facts(value).value_or(Facts{}).alignment;
}

std::optional<IndexAnalysis::Runs> IndexAnalysis::runs(Value value, int depth) const {
  if (const std::optional<Slope> known = slope(value)) return Runs{0, known->per_row};
  const auto& [code, operands, literal] = definitions_[value];
  if (depth > deepest || !(is_arithmetic(code) || code == Opcode::load)) return std::nullopt;
  if ((code == Opcode::divide || code == Opcode::remainder) &&
      definitions_[operands[0]].code == Opcode::row_index) {
    const WideInt rows = constant(operands[1]).value_or(Scalar{}).to_integer();
    if (rows <= 0) return std::nullopt;
    return Runs{static_cast<std::int64_t>(rows), code == Opcode::remainder ? 1 : 0};
  }
  Runs result;
  for (const Value operand : operands) {
    const std::optional<Runs> part = runs(operand, depth + 1);
    if (!part || (part->step != 0 && code != Opcode::add)) return std::nullopt;
    result = {std::gcd(result.rows, part->rows), result.step + part->step};
  }
  return result;
}

int IndexAnalysis::counting_rows(Value value) const {
  const auto [rows, columns] = kernel_.shape(value);
  if (columns > 1 || kernel_.dtype(value) != DType::i32) return 0;
  const std::optional<Runs> found = runs(value, 0);
  return found && found->step == 1 ? static_cast<int>(std::gcd(found->rows, rows)) : 0;
}

Value IndexAnalysis::first(Value value, Builder& builder) const {
  const Definitions::Definition& definition = definitions_[value];
  if (definition.code == Opcode::row_index || definition.code == Opcode::column_index) {
    return builder.integer(0, DType::i32);
  }
  if (!kernel_.shape(value).is_tile()) return value;
  const Value a = first(definition.operands[0], builder);
  if (definition.code == Opcode::transpose) return a;
  return builder.apply(definition.code, {a, first(definition.operands[1], builder)});
}

IndexAnalysis::Range IndexAnalysis::range(Value value, Builder& builder) const {
  const auto [per_row, per_column] = slope(value).value_or(Slope{});
  const std::int64_t down = per_row * (kernel_.shape(value).rows - 1);
  const std::int64_t across = per_column * (kernel_.shape(value).columns - 1);
  const std::int64_t least = std::min<std::int64_t>(down, 0) + std::min<std::int64_t>(across, 0);
  const std::int64_t most = down + across - least;
  const Value start = builder.cast(first(value, builder), DType::i64);
  Range result{builder.apply(Opcode::add, {start, builder.integer(least)}),
               builder.apply(Opcode::add, {start, builder.integer(most)}), builder.boolean(true)};
  const auto also = [&](Opcode compare, Value end, WideInt limit) {
    result.is_exact =
        builder.apply(Opcode::logical_and,
                      {result.is_exact, builder.apply(compare, {end, builder.integer(limit)})});
  };
  if (least < 0) also(Opcode::greater_equal, result.low, lowest(DType::i32));
  if (most > 0) also(Opcode::less_equal, result.high, highest(DType::i32));
  return result;
}

std::optional<Value> IndexAnalysis::lies_within(Value index, Value extent, Builder& builder) const {
  if (!slope(index)) return std::nullopt;
  const Range x = range(index, builder);
  return builder.apply(Opcode::logical_and,
                       {builder.apply(Opcode::greater_equal, {x.low, builder.integer(0)}),
                        builder.apply(Opcode::less, {x.high, builder.cast(extent, DType::i64)})});
}

std::optional<Value> IndexAnalysis::holds_throughout(Value mask, Builder& builder) const {
  return holds_throughout(mask, builder, 0);
}

std::optional<Value> IndexAnalysis::holds_throughout(Value mask, Builder& builder,
                                                     int depth) const {
  if (!kernel_.shape(mask).is_tile()) return mask;
  if (depth > deepest) return std::nullopt;
  const auto& [code, operands, literal] = definitions_[mask];
  if (code == Opcode::logical_and || code == Opcode::logical_or) {
    const std::optional<Value> a = holds_throughout(operands[0], builder, depth + 1);
    const std::optional<Value> b = holds_throughout(operands[1], builder, depth + 1);
    if (a && b) return builder.apply(code, {*a, *b});
    if (code == Opcode::logical_and) return std::nullopt;
    return a ? a : b;
  }
  const bool is_less = code == Opcode::less || code == Opcode::less_equal;
  const bool is_greater = code == Opcode::greater || code == Opcode::greater_equal;
  if ((!is_less && !is_greater) || !slope(operands[0]) || !slope(operands[1])) return std::nullopt;
  const Range a = range(operands[0], builder);
  const Range b = range(operands[1], builder);
  const Value holds = builder.apply(code, {is_less ? a.high : a.low, is_less ? b.low : b.high});
  return builder.apply(Opcode::logical_and,
                       {holds, builder.apply(Opcode::logical_and, {a.is_exact, b.is_exact})});
}

}  // namespace kiln::ir
