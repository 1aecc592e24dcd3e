#include "ir/passes/lower_tile_access.hpp"

#include <algorithm>

namespace kiln::ir {
namespace {

class TileLowering {
 public:
  TileLowering(Kernel& kernel, const IndexAnalysis& analysis, const Op& op,
               std::span<const AxisAccess> axes, Builder& builder)
      : kernel_(kernel), analysis_(analysis), op_(op), axes_(axes), b_(builder) {}

  void lower(const Specialization::Argument& layout) {
    const Value where = op_.is_masked ? op_.operands[axes_.size()] : b_.boolean(true);
    const Value where_is_whole = or_false(analysis_.holds_throughout(where, b_));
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
    const int run = layout.is_aligned && kernel_.shape(where).columns == 1 ? run_of_columns() : 1;
    const int row_axis = (is_load || op_.is_atomic) && run > 1 ? find_row_axis() : -1;
    std::vector<Value> operands{kernel_.parameters[op_.parameter].value, offset_, mask_, is_whole_};
    if (row_axis >= 0) {
      operands.insert(operands.end(), {where, where_is_whole});
      for (const AxisAccess& axis : axes_) operands.push_back(corner_of(axis));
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
    access.run = run;
    access.row_axis = row_axis;
    if (row_axis >= 0) access.box_rows = analysis_.counting_rows(axes_[row_axis].index);
    access.has_adjacent_columns =
        (layout.has_unit_stride || layout.is_aligned) && has_adjacent_columns();
    if (!is_narrower) return;
    const Value narrow = kernel_.new_value(kernel_.type(op_.result()));
    const auto [rows, columns] = kernel_.shape(op_.result());
    kernel_.values[narrow].shape = read;
    access.results = {narrow};
    b_.add(Opcode::broadcast, {narrow, b_.integer(rows), b_.integer(columns)}).results =
        op_.results;
  }

 private:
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
    offset_ = b_.apply(
        Opcode::add,
        {offset_, b_.apply(Opcode::multiply, {b_.cast(axis.index, DType::i64), axis.stride})});
  }

  [[nodiscard]] bool has_adjacent_columns() const {
    const auto is_same_across = [&](const AxisAccess& axis) {
      return kernel_.shape(axis.index).columns == 1;
    };
    return !axes_.empty() && !axes_.back().repeats &&
           analysis_.slope(axes_.back().index) == Slope{0, 1} &&
           std::all_of(axes_.begin(), axes_.end() - 1, is_same_across);
  }

  [[nodiscard]] int run_of_columns() const {
    if (!has_adjacent_columns()) return 1;
    const Value last = axes_.back().index;
    const int per_vector =
        16 / static_cast<int>(size_of(kernel_.parameters[op_.parameter].type.dtype));
    const bool runs =
        analysis_.alignment(last) >= per_vector && kernel_.shape(last).columns % per_vector == 0;
    return runs ? per_vector : 1;
  }

  [[nodiscard]] int find_row_axis() const {
    const Parameter& tensor = kernel_.parameters[op_.parameter];

    int found = -1;
    for (std::size_t axis = 0; axis + 1 < axes_.size(); ++axis) {
      if (tensor.kind != Parameter::Kind::scratch && tensor.axes[axis].broadcasts) return -1;
      if (!kernel_.shape(axes_[axis].index).is_tile()) continue;
      if (found >= 0 || analysis_.counting_rows(axes_[axis].index) == 0) return -1;
      found = static_cast<int>(axis);
    }
    return found;
  }

  Value corner_of(const AxisAccess& axis) {
    if (!analysis_.slope(axis.index)) return axis.index;
    const Value first = analysis_.first(axis.index, b_);
    if (kernel_.dtype(first) == DType::i32) return first;
    const Value above = b_.apply(Opcode::max, {b_.cast(first, DType::i64), b_.integer(-1)});
    return b_.cast(b_.apply(Opcode::min, {above, b_.integer(highest(DType::i32))}), DType::i32);
  }

  Kernel& kernel_;
  const IndexAnalysis& analysis_;
  const Op& op_;
  std::span<const AxisAccess> axes_;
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
