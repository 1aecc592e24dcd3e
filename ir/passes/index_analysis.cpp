#include "ir/passes/index_analysis.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "ir/passes/index_rules.hpp"

namespace kiln::ir {
namespace {

// Bounds on how far the walks below recurse.
constexpr int deepest_tile = 32, deepest_condition = 8;
constexpr int most_visits = 8;

Interval intersection(Interval a, Interval b) {
  const Interval both{std::max(a.low, b.low), std::min(a.high, b.high)};
  // No stage runs if it is empty.
  return both.low <= both.high ? both : a;
}

std::int64_t common_multiple(std::int64_t a, std::int64_t b) {
  return std::lcm(a, b) <= 1 << 30 ? std::lcm(a, b) : a;
}

void fit(AxisFacts& axis, int size) {
  if (size == 1) axis = {.divisor = axis.divisor};
  if (axis.length >= size) axis = {0, axis.step, axis.divisor};
}

/// A tile that counts up from a multiple of its size cannot cross the end of its type.
bool stays_aligned(const AxisFacts& along, int size) {
  return along.step == 1 &&
         std::gcd(along.divisor, 1 << 30) >= (along.length == 0 ? size : along.length);
}

/// The multiples of `divisor` in the range.
Interval multiples_in(Interval range, std::int64_t divisor) {
  if (divisor < 2) return range;
  const auto above = [&](WideInt number) { return (number % divisor + divisor) % divisor; };
  return intersection(range, {range.low + above(-range.low), range.high - above(range.high)});
}

}  // namespace

IndexAnalysis::IndexAnalysis(const Kernel& kernel, const Specialization& specialization)
    : kernel_(kernel), definitions_(kernel), facts_(kernel.values.size()) {
  assume_layouts(specialization);
  // A later check on the device would not have stopped an earlier stage.
  for (const Op& op : kernel.body.ops) {
    if (is_stage(op)) break;
    if (op.code == Opcode::require) assume(op.operands[0], 0);
  }
  for (const Input& input : kernel.inputs) record(input.value, unknown(input.value));
  // A loop's variable is taken to keep the divisor that it starts with, until that proves false.
  for (int visits = 0; visits == 0 || std::exchange(is_unsettled_, false); ++visits) {
    if (visits == most_visits) {
      for (auto& [variable, divisor] : carried_divisors_) divisor = 1;
    }
    visit(kernel.body);
  }
}

void IndexAnalysis::assume_layouts(const Specialization& specialization) {
  for (const Dimension& dimension : kernel_.dimensions)
    assume_range(dimension.value, {0, highest(DType::i64)}, 0);
  for (std::size_t i = 0; i < specialization.arguments.size(); ++i) {
    if (!specialization.arguments[i].is_aligned) continue;
    const Parameter& tensor = kernel_.parameters[i];
    for (const Axis& axis : tensor.axes) {
      if (axis.dimension < 0 || axis.broadcasts) continue;
      const Value size = kernel_.dimensions[axis.dimension].value;
      assume_range(size, {1, highest(DType::i32)}, 0);
      if (&axis == &tensor.axes.back())
        assume_divisor(size, 16 / static_cast<std::int64_t>(size_of(tensor.type.dtype)));
    }
  }
}

void IndexAnalysis::assume(Value condition, int depth) {
  const Definitions::Definition& made = definitions_[condition];
  if (made.code == Opcode::logical_and && depth < deepest_condition) {
    for (const Value part : made.operands) assume(part, depth + 1);
  }
  if (!is_comparison(made.code) || !is_integer(kernel_.dtype(made.operands[0]))) return;
  const Interval all = range_of(kernel_.dtype(made.operands[0]));
  for (const int side : {0, 1}) {
    const Value subject = made.operands[side];
    const std::optional<Scalar> limit = definitions_.constant(made.operands[1 - side]);
    if (!limit || made.code == Opcode::not_equal) continue;
    const WideInt number = limit->to_integer();
    if (made.code == Opcode::equal) {
      const Definitions::Definition& rest = definitions_[subject];
      if (number != 0 || rest.code != Opcode::remainder) continue;
      const WideInt size = definitions_.constant(rest.operands[1]).value_or(Scalar{}).to_integer();
      if (size > 0 && size < 1 << 30)
        assume_divisor(rest.operands[0], static_cast<std::int64_t>(size));
      continue;
    }
    const bool is_less = made.code == Opcode::less || made.code == Opcode::less_equal;
    const int gap = made.code == Opcode::less || made.code == Opcode::greater ? 1 : 0;
    assume_range(
        subject,
        is_less == (side == 0) ? Interval{all.low, number - gap} : Interval{number + gap, all.high},
        0);
  }
}

void IndexAnalysis::assume_range(Value value, Interval range, int depth) {
  Interval& known = assumed_ranges_.try_emplace(value, range).first->second;
  known = intersection(known, range);
  const Definitions::Definition& made = definitions_[value];
  if ((made.code != Opcode::max && made.code != Opcode::min) || depth > deepest_condition) return;
  const Interval all = range_of(kernel_.dtype(value));
  for (const Value operand : made.operands) {
    assume_range(
        operand,
        made.code == Opcode::max ? Interval{all.low, range.high} : Interval{range.low, all.high},
        depth + 1);
  }
}

void IndexAnalysis::assume_divisor(Value value, std::int64_t divisor) {
  std::int64_t& known = assumed_divisors_.try_emplace(value, 1).first->second;
  known = common_multiple(known, divisor);
}

void IndexAnalysis::visit_loop(const Op& op) {
  const LoopView loop{op};
  const WideInt first = (*this)[loop.first()].range.low;
  record(loop.index(), {{first, std::max(first, (*this)[loop.end()].range.high - 1)}});
  loop_ends_[loop.index()] = loop.end();
  // Gives whether the variable's divisor has had to fall.
  const auto take_on = [&](std::size_t i, Value value) {
    const DType dtype = kernel_.dtype(value);
    if (!is_integer(dtype) || kernel_.shape(value).is_tile()) return false;
    std::int64_t& divisor = carried_divisors_[loop.current(i)];
    const std::int64_t before = std::exchange(divisor, std::gcd(divisor, (*this)[value].divisor()));
    for (const Value variable : {loop.current(i), op.results[i]})
      record(variable, {range_of(dtype), {.divisor = divisor}, {.divisor = divisor}});
    return divisor != before;
  };
  for (std::size_t i = 0; i < loop.variables(); ++i) take_on(i, loop.initial(i));
  visit(loop.body());
  for (std::size_t i = 0; i < loop.variables(); ++i) is_unsettled_ |= take_on(i, loop.next(i));
}

void IndexAnalysis::visit(const Block& block) {
  for (const Op& op : block.ops) {
    if (op.code == Opcode::grid) {
      for (std::size_t axis = 0; axis < op.blocks[0].arguments.size(); ++axis) {
        const WideInt count = (*this)[op.operands[axis]].range.high;
        record(op.blocks[0].arguments[axis],
               {{0, std::clamp<WideInt>(count, 1, most_programs) - 1}});
      }
    } else if (op.code == Opcode::loop) {
      visit_loop(op);
      continue;
    }
    for (const Block& inner : op.blocks) visit(inner);
    if (op.blocks.empty() && !op.results.empty()) record(op.result(), derive(op));
    for (std::size_t i = 0; op.code == Opcode::branch && i < op.results.size(); ++i) {
      if (kernel_.shape(op.results[i]).is_tile()) continue;
      record(op.results[i],
             either_of((*this)[op.blocks[0].yields[i]], (*this)[op.blocks[1].yields[i]]));
    }
  }
}

void IndexAnalysis::record(Value value, IndexFacts facts) {
  const auto [rows, columns] = kernel_.shape(value);
  fit(facts.down, rows);
  fit(facts.across, columns);
  const auto is_level = [](const AxisFacts& axis) { return axis.step == 0 && !axis.counts_groups; };
  if ((is_level(facts.down) && (is_level(facts.across) || stays_aligned(facts.across, columns))) ||
      (is_level(facts.across) && stays_aligned(facts.down, rows))) {
    facts.may_wrap = false;
  }
  if (!kernel_.shape(value).is_tile()) facts.depth = 0;
  // A comparison of two corners must show whether the tile has wrapped.
  const std::int64_t span =
      std::abs(facts.down.step) * rows + std::abs(facts.across.step) * columns;
  if (facts.depth > deepest_tile || span > 1 << 30) facts = unknown(value);
  if (const auto range = assumed_ranges_.find(value); range != assumed_ranges_.end())
    facts.range = intersection(facts.range, range->second);
  if (const auto divisor = assumed_divisors_.find(value); divisor != assumed_divisors_.end())
    facts.down.divisor = facts.across.divisor = common_multiple(facts.divisor(), divisor->second);
  facts.range = multiples_in(facts.range, facts.divisor());
  facts_[value] = facts;
}

IndexFacts IndexAnalysis::unknown(Value value) const {
  const auto [rows, columns] = kernel_.shape(value);
  return {.range = range_of(kernel_.dtype(value)),
          .down = {rows > 1 ? 1 : 0},
          .across = {columns > 1 ? 1 : 0},
          .may_overflow = true};
}

IndexFacts IndexAnalysis::operator[](Value value) const {
  return value < facts_.size() ? facts_[value].value_or(unknown(value)) : unknown(value);
}

IndexFacts IndexAnalysis::derive(const Op& op) const {
  const DType dtype = kernel_.dtype(op.result());
  const Shape shape = kernel_.shape(op.result());
  std::vector<IndexFacts> operands;
  operands.reserve(op.operands.size());
  for (const Value operand : op.operands) operands.push_back((*this)[operand]);
  switch (op.code) {
    case Opcode::constant: {
      if (is_float(dtype)) return unknown(op.result());
      const WideInt number = op.literal.to_integer();
      const auto size = static_cast<std::int64_t>((number < 0 ? -number : number) % (1 << 30));
      const AxisFacts along{.divisor =
                                number == size || number == -size ? size : std::gcd(size, 1 << 30)};
      return {{number, number}, along, along};
    }
    case Opcode::row_index: return {{0, shape.rows - 1}, {0, 1, 0}, {}};
    case Opcode::column_index: return {{0, shape.columns - 1}, {}, {0, 1, 0}};
    case Opcode::broadcast: ++operands[0].depth; return operands[0];
    case Opcode::load: {
      // Reading it again elsewhere, and as a scalar, must give the same.
      const Parameter& tensor = kernel_.parameters[op.parameter];
      if (tensor.is_written || std::ranges::any_of(tensor.axes, &Axis::broadcasts))
        return unknown(op.result());
      return facts_of_function(dtype, operands);
    }
    case Opcode::subtract: {
      IndexFacts facts = facts_of(op.code, dtype, dtype, operands);
      const std::optional<WideInt> least = least_remaining(op.operands[0], op.operands[1]);
      if (least && !facts.may_overflow)
        facts.range = intersection(facts.range, {*least, facts.range.high});
      return facts;
    }
    default:
      if (!is_arithmetic(op.code) || operands.empty()) return unknown(op.result());
      return facts_of(op.code, kernel_.dtype(op.operands.back()), dtype, operands);
  }
}

std::pair<Value, WideInt> IndexAnalysis::split_offset(Value value) const {
  value = uncast(value);
  const Definitions::Definition& made = definitions_[value];
  if ((made.code != Opcode::add && made.code != Opcode::subtract) || (*this)[value].may_overflow)
    return {value, 0};
  const std::optional<Scalar> term = definitions_.constant(made.operands[1]);
  if (!term) return {value, 0};
  return {uncast(made.operands[0]), term->to_integer() * (made.code == Opcode::add ? 1 : -1)};
}

std::optional<WideInt> IndexAnalysis::least_remaining(Value a, Value b) const {
  const auto [index, taken] = split_offset(b);
  const auto end = loop_ends_.find(index);
  if (end == loop_ends_.end()) return std::nullopt;
  const auto [count, past] = split_offset(end->second);
  const auto [start, added] = split_offset(a);
  if (start != count) return std::nullopt;
  return added - taken - past + 1;
}

Value IndexAnalysis::uncast(Value value) const {
  while (definitions_[value].code == Opcode::cast) {
    const Value source = definitions_[value].operands[0];
    const DType dtype = kernel_.dtype(value);
    if (!is_integer(kernel_.dtype(source)) || !is_integer(dtype) ||
        !(*this)[source].range.fits(dtype)) {
      break;
    }
    value = source;
  }
  return value;
}

Value IndexAnalysis::part_of(Value value, Position at, Builder& builder) const {
  Parts known;
  return part_of(value, at, builder, known);
}

Value IndexAnalysis::part_of(Value value, Position at, Builder& builder, Parts& known) const {
  const auto [rows, columns] = kernel_.shape(value);
  if ((!at.row || rows == 1) && (!at.column || columns == 1)) return value;
  if (const auto found = known.find(value); found != known.end()) return found->second;
  const Definitions::Definition& made = definitions_[value];
  if (is_tile_index(made.code))
    return builder.integer((rows > 1 ? at.row : at.column).value_or(0), DType::i32);
  if (made.code == Opcode::broadcast) return part_of(made.operands[0], at, builder, known);
  std::vector<Value> operands;
  operands.reserve(made.operands.size());
  for (const Value operand : made.operands)
    operands.push_back(part_of(operand, at, builder, known));
  Op& part = builder.add(made.code, kernel_.type(value), std::move(operands));
  part.parameter = made.parameter;
  part.is_masked = made.is_masked;
  return known[value] = part.result();
}

Position IndexAnalysis::corner(Shape shape, std::int64_t down, std::int64_t across, bool greatest) {
  return {(greatest ? down > 0 : down < 0) ? shape.rows - 1 : 0,
          (greatest ? across > 0 : across < 0) ? shape.columns - 1 : 0};
}

Value IndexAnalysis::does_not_wrap(Value value, Builder& builder) const {
  const IndexFacts x = (*this)[value];
  if (!x.may_wrap) return builder.boolean(true);
  const auto end = [&](bool greatest) {
    return part_of(value, corner(kernel_.shape(value), x.down.step, x.across.step, greatest),
                   builder);
  };
  return builder.apply(Opcode::less_equal, {end(false), end(true)});
}

std::optional<Value> IndexAnalysis::lies_within(Value index, Value extent, Builder& builder) const {
  const IndexFacts x = (*this)[index];
  if (!x.is_affine()) return std::nullopt;
  // As unsigned, a negative index is too large as well.
  const DType dtype = size_of(kernel_.dtype(extent)) == 4 ? DType::u32 : DType::u64;
  const auto is_inside = [&](bool greatest) {
    const Position at = corner(kernel_.shape(index), x.down.step, x.across.step, greatest);
    return builder.apply(Opcode::less, {builder.cast(part_of(index, at, builder), dtype),
                                        builder.cast(extent, dtype)});
  };
  if (x.range.low >= 0 && !x.may_wrap) return is_inside(true);
  const Value both = builder.apply(Opcode::logical_and, {is_inside(false), is_inside(true)});
  if (is_signed(kernel_.dtype(index))) return both;
  return builder.apply(Opcode::logical_and, {both, does_not_wrap(index, builder)});
}

std::optional<Value> IndexAnalysis::is_uniformly(Value mask, bool wanted, Builder& builder) const {
  return is_uniformly(mask, wanted, builder, 0);
}

std::optional<Value> IndexAnalysis::is_uniformly(Value mask, bool wanted, Builder& builder,
                                                 int depth) const {
  const auto as_wanted = [&](Value holds) {
    return wanted ? holds : builder.apply(Opcode::logical_not, {holds});
  };
  if (!kernel_.shape(mask).is_tile()) return as_wanted(mask);
  if (depth > deepest_condition) return std::nullopt;
  const Definitions::Definition& made = definitions_[mask];
  const std::vector<Value>& in = made.operands;
  if (made.code == Opcode::broadcast || made.code == Opcode::logical_not)
    return is_uniformly(in[0], wanted == (made.code == Opcode::broadcast), builder, depth + 1);
  if (made.code == Opcode::logical_and || made.code == Opcode::logical_or) {
    const bool needs_both = wanted == (made.code == Opcode::logical_and);
    const std::optional<Value> a = is_uniformly(in[0], wanted, builder, depth + 1);
    const std::optional<Value> b = is_uniformly(in[1], wanted, builder, depth + 1);
    if (a && b)
      return builder.apply(needs_both ? Opcode::logical_and : Opcode::logical_or, {*a, *b});
    if (needs_both) return std::nullopt;
    return a ? a : b;
  }
  if ((made.code != Opcode::less && made.code != Opcode::less_equal) ||
      !is_integer(kernel_.dtype(in[0]))) {
    return std::nullopt;
  }
  const IndexFacts a = (*this)[in[0]];
  const IndexFacts b = (*this)[in[1]];
  if (!a.is_affine() || !b.is_affine()) return std::nullopt;
  // The element that is the first to differ.
  const Position at =
      corner(kernel_.shape(mask), a.down.step - b.down.step, a.across.step - b.across.step, wanted);
  const Value holds = as_wanted(part_of(mask, at, builder));
  const Value is_exact = builder.apply(
      Opcode::logical_and, {does_not_wrap(in[0], builder), does_not_wrap(in[1], builder)});
  return builder.apply(Opcode::logical_and, {holds, is_exact});
}

}  // namespace kiln::ir
