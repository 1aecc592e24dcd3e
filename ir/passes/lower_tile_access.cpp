#include "ir/passes/lower_tile_access.hpp"

#include <algorithm>
#include <numeric>

namespace kiln::ir {
namespace {

using Obstacle = AccessPattern::Obstacle;

class TileLowering {
 public:
  TileLowering(Kernel& kernel, const IndexAnalysis& analysis, const Op& op,
               std::span<const AxisAccess> axes, Builder& builder)
      : kernel_(kernel),
        analysis_(analysis),
        op_(op),
        axes_(axes.begin(), axes.end()),
        b_(builder) {}

  void lower(const Specialization::Argument& layout) {
    for (AxisAccess& axis : axes_) {
      // An index need not be widened, which could hide its steps.
      const Value narrow = analysis_.uncast(axis.index);
      if (kernel_.dtype(narrow) == DType::i32) axis.index = narrow;
    }
    const Value where = op_.is_masked ? op_.operands[axes_.size()] : b_.boolean(true);
    const Value where_is_whole = or_false(analysis_.is_uniformly(where, true, b_));
    mask_ = where;
    is_whole_ = where_is_whole;
    offset_ = b_.integer(0);
    // Scalar axes first, so that their share of the offset is worked out once.
    for (const bool tiles : {false, true}) {
      for (const AxisAccess& axis : axes_) {
        if (kernel_.shape(axis.index).is_tile() == tiles) add_axis(axis);
      }
    }
    const bool is_load = op_.code == Opcode::load;
    const AccessPattern pattern = find_pattern(layout);
    std::vector<Value> operands{kernel_.parameters[op_.parameter].value, offset_, mask_, is_whole_};
    if (pattern.row_axis >= 0) {
      operands.insert(operands.end(), {where, where_is_whole});
      for (const AxisAccess& axis : axes_) operands.push_back(corner_of(axis, pattern));
    }
    if (!is_load) operands.push_back(op_.operands.back());
    // Along an axis that repeats, one row or column is read for all.
    const Shape read = kernel_.shape(offset_) | kernel_.shape(mask_);
    const bool is_narrower = is_load && read != kernel_.shape(op_.result());
    if (!read.is_tile() && is_load) operands.resize(3);
    Op& access = b_.add(is_load ? Opcode::read : Opcode::write, std::move(operands));
    access.results = op_.results;
    access.parameter = op_.parameter;
    access.is_atomic = op_.is_atomic;
    access.combiner = op_.combiner;
    access.pattern = pattern;
    if (!is_narrower) return;
    const Value narrow = kernel_.new_value(kernel_.type(op_.result()));
    kernel_.values[narrow].shape = read;
    access.results = {narrow};
    b_.broadcast(narrow, kernel_.shape(op_.result()));
    b_.rename_last(op_.result());
  }

 private:
  /// The elements in 16 bytes.
  [[nodiscard]] int vector() const {
    return 16 / static_cast<int>(size_of(kernel_.parameters[op_.parameter].type.dtype));
  }

  Value or_false(std::optional<Value> value) { return value ? *value : b_.boolean(false); }
  Value both(Value a, Value b) { return b_.apply(Opcode::logical_and, {a, b}); }

  void add_axis(const AxisAccess& axis) {
    if (axis.repeats) return;
    const bool is_narrow = kernel_.dtype(axis.index) == DType::i32;
    const Value extent =
        is_narrow ? b_.cast(b_.apply(Opcode::min, {axis.extent, b_.integer(highest(DType::i32))}),
                            DType::i32)
                  : axis.extent;
    const DType as_unsigned = is_narrow ? DType::u32 : DType::u64;
    Value inside =
        b_.apply(Opcode::less, {b_.cast(axis.index, as_unsigned), b_.cast(extent, as_unsigned)});
    if (axis.may_repeat != no_value)
      inside = b_.apply(Opcode::logical_or, {inside, axis.may_repeat});
    mask_ = both(mask_, inside);
    const bool is_tile = kernel_.shape(axis.index).is_tile();
    is_whole_ =
        both(is_whole_, is_tile ? or_false(analysis_.lies_within(axis.index, extent, b_)) : inside);
    const Value step =
        axis.offset != no_value
            ? axis.offset
            : b_.apply(Opcode::multiply, {b_.cast(axis.index, DType::i64), axis.stride});
    offset_ = b_.apply(Opcode::add, {offset_, step});
  }

  /// A signed index that has wrapped is negative, and so outside the tensor either way.
  [[nodiscard]] bool is_regular(Value index) const {
    return !analysis_[index].may_wrap || is_signed(kernel_.dtype(index));
  }

  /// Whether only the last index changes in that direction, and by one.
  [[nodiscard]] bool is_adjacent(AxisFacts IndexFacts::* along) const {
    const auto is_level = [&](const AxisAccess& axis) {
      return axis.repeats || (analysis_[axis.index].*along).is(0);
    };
    return !axes_.empty() && !axes_.back().repeats && is_regular(axes_.back().index) &&
           (analysis_[axes_.back().index].*along).is(1) &&
           std::all_of(axes_.begin(), axes_.end() - 1, is_level);
  }

  /// The same, within each aligned vector.
  [[nodiscard]] bool has_adjacent_groups() const {
    if (axes_.empty() || axes_.back().repeats || !is_regular(axes_.back().index)) return false;
    return std::ranges::all_of(axes_, [&](const AxisAccess& axis) {
      const AxisFacts across = analysis_[axis.index].across;
      return axis.repeats ||
             (across.length % vector() == 0 && across.step == (&axis == &axes_.back() ? 1 : 0));
    });
  }

  /// The `where`, if there is one.
  [[nodiscard]] std::span<const Value> conditions() const {
    return std::span(op_.operands).subspan(axes_.size(), op_.is_masked ? 1 : 0);
  }

  /// The length of the groups of columns over which none of the values changes.
  [[nodiscard]] std::int64_t level_columns(std::span<const Value> values) const {
    std::int64_t length = 0;
    for (const Value value : values) {
      const AxisFacts across = analysis_[value].across;
      length = std::gcd(length, across.step == 0 ? across.length : 1);
    }
    return length;
  }

  /// Whether the mask keeps one range of the columns of each row that lie inside the tensor.
  [[nodiscard]] bool keeps_range(Value mask, int depth) const {
    constexpr int deepest = 6;
    if (kernel_.shape(mask).columns == 1) return true;
    const Definitions::Definition& made = analysis_.definitions()[mask];
    if (made.code == Opcode::logical_and && depth < deepest) {
      return std::ranges::all_of(made.operands,
                                 [&](Value term) { return keeps_range(term, depth + 1); });
    }
    const auto is_linear = [&](Value side) {
      const IndexFacts facts = analysis_[side];
      return is_integer(kernel_.dtype(side)) && facts.across.length == 0 &&
             (facts.across.step == 0 || !facts.may_wrap ||
              analysis_.uncast(side) == axes_.back().index);
    };
    return (made.code == Opcode::less || made.code == Opcode::less_equal) &&
           std::ranges::all_of(made.operands, is_linear);
  }

  [[nodiscard]] bool has_column_range() const {
    const AxisAccess& last = axes_.back();
    // A narrower index could wrap all the way round within one tile.
    const bool may_return =
        analysis_[last.index].may_wrap && size_of(kernel_.dtype(last.index)) < 4;
    return !may_return && last.may_repeat == no_value &&
           std::ranges::all_of(conditions(), [&](Value where) { return keeps_range(where, 0); });
  }

  [[nodiscard]] Obstacle find_obstacle(const Specialization::Argument& layout) const {
    if (!has_adjacent_groups()) return Obstacle::scattered;
    if (!layout.is_aligned) return Obstacle::layout;
    const Value last = axes_.back().index;
    if (analysis_[last].across.divisor % vector() != 0) return Obstacle::start;
    if (kernel_.shape(last).columns % vector() != 0) return Obstacle::length;
    return level_columns(conditions()) % vector() == 0 ? Obstacle::none : Obstacle::mask;
  }

  [[nodiscard]] AccessPattern find_pattern(const Specialization::Argument& layout) const {
    const Shape shape = kernel_.shape_of_all(op_.operands);
    AccessPattern pattern{.obstacle = find_obstacle(layout)};
    if (pattern.obstacle == Obstacle::none) pattern.vector = vector();
    pattern.has_adjacent_columns = layout.has_unit_stride && is_adjacent(&IndexFacts::across);
    pattern.has_column_range = pattern.has_adjacent_columns && has_column_range();
    pattern.has_adjacent_rows = layout.has_unit_stride && is_adjacent(&IndexFacts::down);
    pattern.equal_columns = static_cast<int>(std::gcd(
        std::gcd(level_columns(indices_of(op_)), level_columns(conditions())), shape.columns));
    if (pattern.obstacle == Obstacle::none || pattern.obstacle == Obstacle::mask)
      find_boxes(pattern);
    return pattern;
  }

  /// Rows go along the one axis whose index steps from row to row. The others may change between
  /// boxes. If none steps, one may still count the groups of equal rows.
  void find_boxes(AccessPattern& pattern) const {
    if (!pattern.has_adjacent_columns || !analysis_[axes_.back().index].down.is(0)) return;
    std::vector<int> changing;
    for (std::size_t axis = 0; axis + 1 < axes_.size(); ++axis) {
      const Value index = axes_[axis].index;
      const bool may_repeat = axes_[axis].may_repeat != no_value;
      if (axes_[axis].repeats || (may_repeat && kernel_.shape(index).is_tile())) return;
      if (analysis_[index].down.is(0)) continue;
      if (!is_regular(index) || size_of(kernel_.dtype(index)) < 4) return;
      changing.push_back(static_cast<int>(axis));
    }
    if (!changing.empty()) choose_row_axis(changing, pattern);
  }

  void choose_row_axis(const std::vector<int>& changing, AccessPattern& pattern) const {
    const auto down = [&](int axis) { return analysis_[axes_[axis].index].down; };
    const auto is_level = [&](int axis) { return down(axis).step == 0; };
    const int rows = kernel_.shape(axes_[changing[0]].index).rows;
    std::int64_t run = rows;
    for (const int axis : changing) run = std::gcd(run, down(axis).length);
    const auto stepping = std::ranges::find_if_not(changing, is_level);
    if (changing.size() == 1 && down(changing[0]).counts_groups &&
        run == down(changing[0]).length) {
      pattern.row_axis = changing[0];
      pattern.equal_rows = static_cast<int>(run);
      pattern.box_rows = rows / pattern.equal_rows;
    } else if (stepping != changing.end() && down(*stepping).step == 1 &&
               std::all_of(stepping + 1, changing.end(), is_level) &&
               (changing.size() == 1 || run > 1)) {
      pattern.row_axis = *stepping;
      pattern.box_rows = static_cast<int>(run);
    }
  }

  Value corner_of(const AxisAccess& axis, const AccessPattern& pattern) {
    const bool is_one_box = analysis_[axis.index].down.is(0) ||
                            pattern.box_rows * pattern.equal_rows == kernel_.shape(axis.index).rows;
    Value first =
        analysis_.part_of(axis.index, {is_one_box ? std::optional(0) : std::nullopt, 0}, b_);
    if (axis.may_repeat != no_value)
      first =
          b_.apply(Opcode::select, {axis.may_repeat, b_.integer(0, kernel_.dtype(first)), first});
    if (kernel_.dtype(first) == DType::i32) return first;
    // An aligned tensor ends before the largest i32. The limits are aligned too.
    const Value above = b_.apply(Opcode::max, {b_.cast(first, DType::i64), b_.integer(-(1 << 30))});
    const WideInt most = highest(DType::i32) - (&axis == &axes_.back() ? vector() - 1 : 0);
    return b_.cast(b_.apply(Opcode::min, {above, b_.integer(most)}), DType::i32);
  }

  Kernel& kernel_;
  const IndexAnalysis& analysis_;
  const Op& op_;
  std::vector<AxisAccess> axes_;
  Builder& b_;
  Value offset_ = no_value, mask_ = no_value, is_whole_ = no_value;
};

}  // namespace

void lower_tile_access(Kernel& kernel, const IndexAnalysis& analysis, const Op& op,
                       std::span<const AxisAccess> axes, const Specialization::Argument& layout,
                       Builder& builder) {
  TileLowering(kernel, analysis, op, axes, builder).lower(layout);
}

}  // namespace kiln::ir
