#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <span>
#include <tuple>

#include "ir/builder.hpp"
#include "ir/dependence.hpp"
#include "ir/passes/lower_tile_access.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

struct Element {
  Value offset, mask;
};

class IndexLowering {
 public:
  IndexLowering(Kernel& kernel, const Specialization& specialization)
      : kernel_(kernel),
        specialization_(specialization),
        dependences_(kernel),
        analysis_(kernel, specialization),
        strided_rank_(specialization.strided_rank) {}

  void lower(Block& block, Dependence control) {
    std::vector<Op> old = std::exchange(block.ops, {});
    for (Op& op : old) {
      if (op.code == Opcode::load || op.code == Opcode::store) {
        Block made;
        Builder builder(kernel_, made.ops, op.location);
        lower_access(op, control, builder);
        // The corner of a gathered tile is loaded again, as a scalar.
        lower(made, control);
        std::ranges::move(made.ops, std::back_inserter(block.ops));
        continue;
      }
      // An earlier pass may have renamed the sizes.
      if (op.code == Opcode::scratch) kernel_.parameters[op.parameter].extents = op.operands;
      if (is_stage(op)) enter_stage(op);
      for (Block& inner : op.blocks) {
        lower(inner, is_stage(op) ? Dependence() : control | dependences_.of_control(op));
      }
      if (is_stage(op)) stage_ = nullptr;
      block.ops.push_back(std::move(op));
    }
  }

 private:
  void enter_stage(const Op& stage) {
    stage_ = &stage;
    is_read_.assign(kernel_.parameters.size(), false);
    walk(stage.blocks[0], [&](const Op& op) {
      if (op.code == Opcode::load) is_read_[op.parameter] = true;
    });
  }

  Value input(Input::Kind kind, int index, int axis, DType dtype, const std::string& name) {
    const auto [position, is_new] = inputs_.try_emplace({kind, index, axis});
    if (is_new) position->second = kernel_.new_input(dtype, name, {no_value, kind, index, axis});
    return position->second;
  }

  Value stride(int parameter, int axis) {
    axis = kernel_.parameters[parameter].given_axis(axis);
    return input(Input::Kind::stride, parameter, axis, DType::i64,
                 fmt::format("{}_stride{}", kernel_.parameters[parameter].name, axis));
  }

  /// Whether the elements of a [*n] tensor lie in memory as they are counted.
  [[nodiscard]] bool is_dense(const Parameter& tensor) const {
    return strided_rank_ == 0 || tensor.kind == Parameter::Kind::scratch;
  }

  void lower_access(const Op& op, Dependence control, Builder& b) {
    const bool is_store = op.code == Opcode::store;
    const bool is_in_grid = stage_ != nullptr && stage_->code == Opcode::grid;
    // Other threads of the program may read these elements, before or after.
    const bool is_ordered = is_in_grid && is_store && is_read_[op.parameter];
    if (is_ordered) b.add(Opcode::barrier);
    kernel_.shape_of_all(op.operands).is_tile() ? lower_tile(op, b) : lower_element(op, control, b);
    if (is_ordered) b.add(Opcode::barrier);
  }

  void lower_element(const Op& op, Dependence control, Builder& b) {
    const Parameter& tensor = kernel_.parameters[op.parameter];
    const bool is_store = op.code == Opcode::store;
    const std::span<const Value> indices = indices_of(op);
    const bool is_in_grid = stage_ != nullptr && stage_->code == Opcode::grid;
    const bool is_stream = tensor.is_erased && !is_in_grid && is_dense(tensor);
    std::vector<Value> operands{tensor.value};
    if (!is_stream) {
      Element element = tensor.is_erased ? locate_by_position(op.parameter, indices[0], b)
                                         : locate_by_axes(op.parameter, indices, b);
      if (op.is_masked)
        element.mask = b.apply(Opcode::logical_and, {element.mask, op.operands[indices.size()]});
      if (is_store && !is_in_grid && !op.is_atomic)
        element.mask = b.apply(Opcode::logical_and, {element.mask, is_writer(op, control, b)});
      operands.insert(operands.end(), {element.offset, element.mask});
    }
    if (is_store) operands.push_back(op.operands.back());
    const Opcode streamed = is_store ? Opcode::stream_write : Opcode::stream_read;
    const Opcode indexed = is_store ? Opcode::write : Opcode::read;
    Op& access = b.add(is_stream ? streamed : indexed, std::move(operands));
    access.results = op.results;
    access.parameter = op.parameter;
    access.is_atomic = op.is_atomic;
    access.combiner = op.combiner;
  }

  [[nodiscard]] Specialization::Argument layout_of_scratch(const Parameter& tensor) const {
    Specialization::Argument layout{.has_unit_stride = true};
    const auto size = static_cast<std::int64_t>(size_of(tensor.type.dtype));
    layout.is_aligned =
        !tensor.extents.empty() && analysis_[tensor.extents.back()].across.divisor * size % 16 == 0;
    return layout;
  }

  void lower_tile(const Op& op, Builder& b) {
    const Parameter& tensor = kernel_.parameters[op.parameter];
    const bool is_scratch = tensor.kind == Parameter::Kind::scratch;
    if (tensor.is_erased && !is_scratch) {
      AxisAccess axis{op.operands[0], extent_of(tensor, 0, b), b.integer(1)};
      if (!is_dense(tensor)) axis.offset = offset_by_merged_axes(op.parameter, axis.index, b);
      return lower_tile_access(kernel_, analysis_, op, {&axis, 1},
                               {.has_unit_stride = is_dense(tensor)}, b);
    }
    const Specialization::Argument layout =
        is_scratch ? layout_of_scratch(tensor) : specialization_.arguments[op.parameter];
    std::vector<AxisAccess> axes(tensor.rank());
    Value dense = b.integer(1);
    for (std::size_t k = 0; k < axes.size(); ++k) {
      const std::size_t axis = axes.size() - 1 - k;
      const bool is_packed = is_scratch || (axis == tensor.inner_axis() && layout.has_unit_stride);
      axes[axis] = {op.operands[axis], extent_of(tensor, axis, b),
                    is_packed ? dense : stride(op.parameter, static_cast<int>(axis)),
                    (layout.repeats >> k & 1) != 0};
      // A unit stride shows that the key has looked at the last two axes.
      if (!is_scratch && tensor.axes[axis].broadcasts && (k > 1 || !layout.has_unit_stride)) {
        const Value size = input(Input::Kind::extent, op.parameter, static_cast<int>(axis),
                                 DType::i64, fmt::format("{}_size{}", tensor.name, axis));
        axes[axis].may_repeat = b.apply(Opcode::equal, {size, b.integer(1)});
      }
      dense = b.apply(Opcode::multiply, {dense, axes[axis].extent});
    }
    // The inner axis goes last. One of size 1 may stand anywhere.
    if (!axes.empty()) std::swap(axes[tensor.inner_axis()], axes.back());
    lower_tile_access(kernel_, analysis_, op, axes, layout, b);
  }

  /// Where a whole block, or a whole list, stores one value, this picks the one that does it.
  Value is_writer(const Op& store, Dependence control, Builder& b) {
    if (stage_ == nullptr) {
      if (!kernel_.takes_lists() || kernel_.parameters[store.parameter].per_member) {
        return b.boolean(true);
      }
      return input(Input::Kind::is_last_member, 0, 0, DType::boolean, "is_last_member");
    }
    if ((dependences_.of_all(indices_of(store)) | control).on(Dependence::element)) {
      return b.boolean(true);
    }
    if (is_read_[store.parameter]) b.add(Opcode::barrier);
    const Value index = stage_->blocks[0].arguments[0];
    const Value within = b.apply(Opcode::bit_and, {index, b.integer(stage_->block_size - 1)});
    return b.apply(Opcode::equal, {within, b.integer(0)});
  }

  /// Only a grid can name a position outside a [*n] tensor.
  Element locate_by_position(int parameter, Value index, Builder& b) {
    const Parameter& tensor = kernel_.parameters[parameter];
    const Value offset =
        is_dense(tensor) ? b.cast(index, DType::i64) : offset_by_merged_axes(parameter, index, b);
    if (stage_->code == Opcode::each) return {offset, b.boolean(true)};
    const Value size = b.cast(extent_of(tensor, 0, b), DType::u64);
    return {offset, b.apply(Opcode::less, {b.cast(index, DType::u64), size})};
  }

  Value offset_by_merged_axes(int parameter, Value index, Builder& b) {
    Value offset = b.integer(0);
    Value rest = b.cast(index, DType::u64);
    for (int axis = strided_rank_ - 1; axis >= 0; --axis) {
      Value position = rest;
      if (axis > 0) {
        const Value size =
            input(Input::Kind::merged_size, 0, axis, DType::u64, fmt::format("size{}", axis));
        rest = b.apply(Opcode::divide, {position, size});
        position = b.apply(Opcode::subtract, {position, b.apply(Opcode::multiply, {rest, size})});
      }
      const Value step =
          b.apply(Opcode::multiply, {b.cast(position, DType::i64), stride(parameter, axis)});
      offset = b.apply(Opcode::add, {offset, step});
    }
    return offset;
  }

  Element locate_by_axes(int parameter, std::span<const Value> indices, Builder& b) {
    const Parameter& tensor = kernel_.parameters[parameter];
    Element element{b.integer(0), b.boolean(true)};
    for (std::size_t axis = 0; axis < indices.size(); ++axis) {
      Value index = b.cast(indices[axis], DType::i64);
      const Value extent = extent_of(tensor, axis, b);
      // As unsigned, a negative index is too large as well.
      const Value inside =
          b.apply(Opcode::less, {b.cast(index, DType::u64), b.cast(extent, DType::u64)});
      element.mask = b.apply(Opcode::logical_and, {element.mask, inside});
      if (tensor.kind == Parameter::Kind::scratch) {
        element.offset = b.apply(Opcode::multiply, {element.offset, extent});
      } else {
        index = b.apply(Opcode::multiply, {index, stride(parameter, static_cast<int>(axis))});
      }
      element.offset = b.apply(Opcode::add, {element.offset, index});
    }
    return element;
  }

  Value extent_of(const Parameter& tensor, std::size_t axis, Builder& b) const {
    if (tensor.kind == Parameter::Kind::scratch) return tensor.extents[axis];
    const Axis& declared = tensor.axes[axis];
    if (declared.dimension < 0) return b.integer(declared.size);
    const Dimension& dimension = kernel_.dimensions[declared.dimension];
    return dimension.is_constant ? b.integer(specialization_.dimensions[declared.dimension])
                                 : dimension.value;
  }

  Kernel& kernel_;
  const Specialization& specialization_;
  Dependences dependences_;
  IndexAnalysis analysis_;
  int strided_rank_;
  const Op* stage_ = nullptr;
  std::vector<bool> is_read_;
  std::map<std::tuple<Input::Kind, int, int>, Value> inputs_;
};

}  // namespace

Kernel lower_indexing(Kernel kernel, const Specialization& specialization) {
  IndexLowering(kernel, specialization).lower(kernel.body, {});
  return kernel;
}

}  // namespace kiln::ir
