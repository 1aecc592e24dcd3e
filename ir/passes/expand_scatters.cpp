// A scatter goes along one axis and then the other, unless each index changes along both. Along an
// axis, an index with a constant step is inverted, and any other takes a loop over the sources.
#include <functional>
#include <utility>

#include "ir/passes/index_analysis.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

struct TileAxis {
  int Shape::* size;
  AxisFacts IndexFacts::* facts;
  Opcode index, sum;
};

constexpr TileAxis vertical{&Shape::rows, &IndexFacts::down, Opcode::row_index, Opcode::column_sum};
constexpr TileAxis horizontal{&Shape::columns, &IndexFacts::across, Opcode::column_index,
                              Opcode::row_sum};

class ScatterExpansion {
 public:
  ScatterExpansion(Kernel& kernel, const IndexAnalysis& analysis, const Op& op)
      : kernel_(kernel), analysis_(analysis), op_(op) {}

  void run(Builder& b) {
    const Value row = op_.operands[1];
    const Value column = op_.operands[2];
    Value sums = b.broadcast(op_.operands[0], kernel_.shape_of_all(op_.operands));
    if (kernel_.shape(row).columns == 1) {
      sums = along(vertical, along(horizontal, sums, column, b), row, b);
    } else if (kernel_.shape(column).rows == 1) {
      sums = along(horizontal, along(vertical, sums, row, b), column, b);
    } else {
      sums = one_by_one(sums, b);
    }
    b.add(Opcode::cast, {sums}).results = op_.results;
  }

 private:
  Value positions(const TileAxis& axis, Shape of, Builder& b) {
    Shape shape;
    shape.*axis.size = of.*axis.size;
    return b.tile(axis.index, DType::i32, {b.integer(of.*axis.size)}, shape);
  }

  Value gather(Value tile, Value row, Value column, Builder& b) {
    return b.tile(Opcode::gather, kernel_.type(tile), {tile, row, column},
                  kernel_.shape(row) | kernel_.shape(column));
  }

  /// Leaves the other axis as it is.
  Value gather(const TileAxis& axis, Value tile, Value index, Builder& b) {
    const Value other =
        positions(&axis == &vertical ? horizontal : vertical, kernel_.shape(tile), b);
    return &axis == &vertical ? gather(tile, index, other, b) : gather(tile, other, index, b);
  }

  Value zero(Builder& b) { return b.constant({kernel_.dtype(op_.result()), 0}); }

  Value only(Value condition, Value value, Builder& b) {
    return b.apply(Opcode::select, {condition, value, zero(b)});
  }

  /// Which positions of the result along the axis an index names.
  Value is_named(const TileAxis& axis, Value index, Builder& b) {
    const DType dtype = size_of(kernel_.dtype(index)) == 8 ? DType::i64 : DType::i32;
    const Value own = positions(axis, kernel_.shape(op_.result()), b);
    return b.apply(Opcode::equal, {b.cast(own, dtype), b.cast(index, dtype)});
  }

  /// The sum of `term(k)` for each k below `count`.
  Value sum_over(int count, const std::function<Value(Value, Builder&)>& term, Builder& b) {
    Op loop{.code = Opcode::loop, .location = op_.location};
    Block& body = loop.blocks.emplace_back(Block{{kernel_.new_value(DType::i32)}});
    Builder inside(kernel_, body.ops, op_.location);
    const Value added = term(body.arguments[0], inside);
    body.arguments.push_back(kernel_.new_value_like(added));
    body.yields = {inside.apply(Opcode::add, {body.arguments[1], added})};
    loop.operands = {b.integer(0, DType::i32), b.integer(count, DType::i32),
                     b.broadcast(zero(b), kernel_.shape(added))};
    loop.results = {kernel_.new_value_like(added)};
    return (b.add(Opcode::loop) = std::move(loop)).result();
  }

  Value along(const TileAxis& axis, Value values, Value index, Builder& b) {
    Shape shape = kernel_.shape(values);
    const int count = std::exchange(shape.*axis.size, 1);
    if (kernel_.shape(index).*axis.size == 1)
      return only(is_named(axis, index, b), b.tile(axis.sum, kernel_.type(values), {values}, shape),
                  b);
    const AxisFacts facts = analysis_[index].*axis.facts;
    if (facts.length == 0 && facts.step != 0 && size_of(kernel_.dtype(index)) >= 4)
      return inverted(axis, values, index, facts.step, b);
    const auto term = [&](Value k, Builder& inside) {
      const Value is_target = is_named(axis, gather(axis, index, k, inside), inside);
      return only(is_target, gather(axis, values, k, inside), inside);
    };
    return sum_over(count, term, b);
  }

  /// Right also if the index wraps, since no tile is long enough to come round again.
  Value inverted(const TileAxis& axis, Value values, Value index, std::int64_t step, Builder& b) {
    const DType dtype = size_of(kernel_.dtype(index)) == 8 ? DType::i64 : DType::i32;
    const Shape shape = kernel_.shape(op_.result());
    const Value first = analysis_.part_of(
        index, &axis == &vertical ? Position{.row = 0} : Position{.column = 0}, b);
    const Value distance =
        b.apply(Opcode::subtract, {b.cast(positions(axis, shape, b), dtype), b.cast(first, dtype)});
    if (step == 1) {
      const bool is_identity = analysis_[index].range == Interval{0, shape.*axis.size - 1} &&
                               kernel_.shape(values).*axis.size == shape.*axis.size &&
                               !analysis_[index].may_wrap;
      return is_identity ? values : gather(axis, values, distance, b);
    }
    const Value stride = b.integer(step, dtype);
    const Value rest = b.apply(Opcode::remainder, {distance, stride});
    return only(b.apply(Opcode::equal, {rest, b.integer(0, dtype)}),
                gather(axis, values, b.apply(Opcode::divide, {distance, stride}), b), b);
  }

  Value one_by_one(Value values, Builder& b) {
    const Shape shape = kernel_.shape(values);
    const auto term = [&](Value k, Builder& inside) {
      const Value columns = inside.integer(shape.columns, DType::i32);
      const auto element = [&](Value tile) {
        return gather(inside.broadcast(tile, shape), inside.apply(Opcode::divide, {k, columns}),
                      inside.apply(Opcode::remainder, {k, columns}), inside);
      };
      const Value is_target = inside.apply(
          Opcode::logical_and, {is_named(vertical, element(op_.operands[1]), inside),
                                is_named(horizontal, element(op_.operands[2]), inside)});
      return only(is_target, element(values), inside);
    };
    return sum_over(shape.size(), term, b);
  }

  Kernel& kernel_;
  const IndexAnalysis& analysis_;
  const Op& op_;
};

}  // namespace

Kernel expand_scatters(Kernel kernel, const Specialization& specialization) {
  bool has_scatters = false;
  walk(kernel.body, [&](const Op& op) { has_scatters |= op.code == Opcode::scatter_add; });
  if (!has_scatters) return kernel;
  const IndexAnalysis analysis(kernel, specialization);
  rewrite(kernel, kernel.body, [&](const Op& op, Builder& builder) {
    if (op.code == Opcode::scatter_add) ScatterExpansion(kernel, analysis, op).run(builder);
    return op.code == Opcode::scatter_add;
  });
  return kernel;
}

}  // namespace kiln::ir
