#include <fmt/format.h>

#include <utility>

#include "ir/builder.hpp"
#include "ir/limits.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

std::string text_of(Shape shape) { return fmt::format("{} x {}", shape.rows, shape.columns); }

class ShapeInference {
 public:
  explicit ShapeInference(Kernel& kernel) : kernel_(kernel), constants_(kernel.values.size()) {
    walk(kernel.body, [&](const Op& op) {
      if (op.code == Opcode::constant) constants_[op.result()] = op.literal;
    });
  }

  void run() {
    // A variable that starts as a scalar takes the shape that its loop gives it, so nothing is
    // refused until the shapes have stopped growing.
    for (changed_ = true; std::exchange(changed_, false);)
      walk(kernel_.body, [&](const Op& op) { infer(op); });
    walk(kernel_.body, [&](Op& op) {
      check(op);
      if (op.code == Opcode::grid) read_schedule(op);
    });
    rewrite(kernel_, kernel_.body, [&](Op& op, Builder& builder) {
      if (op.code == Opcode::branch || op.code == Opcode::loop) widen_passed_values(op, builder);
      return false;
    });
  }

 private:
  [[nodiscard]] Shape shape(Value value) const { return kernel_.shape(value); }

  void grow(Value value, Shape to) {
    changed_ |= (shape(value) | to) != shape(value);
    kernel_.values[value].shape = shape(value) | to;
  }

  [[nodiscard]] int constant(const Op& op, Value value, std::string_view what, int least,
                             int most) const {
    const std::optional<Scalar>& known = constants_[value];
    if (!known) {
      fail(op.location, fmt::format("{} must be known when the kernel is compiled", what),
           "compute it from literals, 'const' parameters and 'const' dimensions");
    }
    const WideInt number = known->to_integer();
    if (number < least || number > most) {
      fail(op.location,
           fmt::format("{} must lie from {} to {}, but is {}", what, least, most, number));
    }
    return static_cast<int>(number);
  }

  [[nodiscard]] int size(const Op& op, std::size_t operand) const {
    return constant(op, op.operands[operand], "a tile's size", 1, limits::tile_size);
  }

  [[nodiscard]] Shape result_shape(const Op& op) const {
    const Shape all = kernel_.shape_of_all(op.operands);
    if (is_row_reduction(op.code)) return {all.rows, 1};
    if (is_column_reduction(op.code)) return {1, all.columns};
    switch (op.code) {
      case Opcode::row_index: return {size(op, 0), 1};
      case Opcode::column_index: return {1, size(op, 0)};
      case Opcode::broadcast: return {size(op, 1), size(op, 2)};
      case Opcode::transpose: return {all.columns, all.rows};
      case Opcode::dot: return {shape(op.operands[0]).rows, shape(op.operands[1]).columns};
      default: return all;
    }
  }

  void infer(const Op& op) {
    if (op.blocks.empty() && !op.results.empty()) return grow(op.result(), result_shape(op));
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      for (const Block& block : op.blocks) grow(op.results[i], shape(block.yields[i]));
      if (op.code != Opcode::loop) continue;
      grow(op.results[i], shape(op.operands[i + 2]));
      grow(op.blocks[0].arguments[i + 1], shape(op.results[i]));
    }
  }

  void require_repeats_to(const Op& op, Value value, Shape whole) const {
    const Shape part = shape(value);
    if ((part.rows == 1 || part.rows == whole.rows) &&
        (part.columns == 1 || part.columns == whole.columns))
      return;
    const std::string& name = kernel_.values[value].name;
    fail(op.location,
         fmt::format("{} is {}, where {} is needed", name.empty() ? "a tile" : "'" + name + "'",
                     text_of(part), text_of(whole)),
         "only an axis of size 1 repeats to meet another");
  }

  void require_scalars(const Op& op, std::span<const Value> values) const {
    const Shape all = kernel_.shape_of_all(values);
    if (!all.is_tile()) return;
    fail(op.location,
         fmt::format("'{}' needs a scalar, but got a tile of {}", info(op.code).spelling,
                     text_of(all)),
         op.code == Opcode::branch ? "choose place by place with 'select'"
                                   : "reduce the tile first");
  }

  void check(const Op& op) const {
    const std::span<const Value> operands = op.operands;
    if (!op.blocks.empty() || op.code == Opcode::print || op.code == Opcode::assertion) {
      require_scalars(op, op.code == Opcode::loop ? operands.first(2) : operands);
      for (std::size_t i = 0; i < op.results.size(); ++i) {
        for (const Block& block : op.blocks)
          require_repeats_to(op, block.yields[i], shape(op.results[i]));
        if (op.code == Opcode::loop) require_repeats_to(op, operands[i + 2], shape(op.results[i]));
      }
      return;
    }
    Shape whole = kernel_.shape_of_all(
        op.code == Opcode::store ? operands.first(operands.size() - 1) : operands);
    if (op.code == Opcode::broadcast || op.code == Opcode::dot) whole = shape(op.result());
    if (std::int64_t{whole.rows} * whole.columns > limits::tile_size) {
      fail(op.location,
           fmt::format("a tile of {} has more than {} places", text_of(whole), limits::tile_size));
    }
    if (op.code == Opcode::dot && shape(operands[0]).columns != shape(operands[1]).rows) {
      fail(op.location,
           fmt::format("'dot' cannot multiply {} by {}", text_of(shape(operands[0])),
                       text_of(shape(operands[1]))),
           "the first tile needs as many columns as the second has rows");
    }
    for (const Value operand : op.code == Opcode::dot ? operands.last(1) : operands)
      require_repeats_to(op, operand, whole);
  }

  void read_schedule(Op& grid) const {
    const std::size_t rank = grid.blocks[0].arguments.size();
    for (std::size_t i = 0; i < grid.knobs.size(); ++i) {
      const Knob knob = grid.knobs[i];
      const int setting =
          constant(grid, grid.operands[rank + i], fmt::format("'{}'", name_of(knob)),
                   knob == Knob::stages ? 1 : 0, 16);
      switch (knob) {
        case Knob::warps: grid.schedule.warps = setting; break;
        case Knob::stages: grid.schedule.stages = setting; break;
        case Knob::overlap: grid.schedule.overlap = setting != 0; break;
        case Knob::ping_pong: grid.schedule.ping_pong = setting != 0; break;
        case Knob::persistent: grid.schedule.persistent = setting != 0; break;
        case Knob::left_in_registers: grid.schedule.left_in_registers = setting != 0; break;
        case Knob::balanced: grid.schedule.balanced = setting != 0; break;
      }
    }
    grid.operands.resize(rank);
    grid.knobs.clear();
  }

  void widen(Value& value, Shape to, Builder& builder) {
    if (shape(value) == to) return;
    const std::vector<Value> operands{value, builder.integer(to.rows), builder.integer(to.columns)};
    value = builder.add(Opcode::broadcast, kernel_.type(value), operands).result();
    kernel_.values[value].shape = to;
  }

  void widen_passed_values(Op& op, Builder& before) {
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      if (op.code == Opcode::loop) widen(op.operands[i + 2], shape(op.results[i]), before);
      for (Block& block : op.blocks) {
        Builder inside(kernel_, block.ops, op.location);
        widen(block.yields[i], shape(op.results[i]), inside);
      }
    }
  }

  Kernel& kernel_;
  std::vector<std::optional<Scalar>> constants_;
  bool changed_ = false;
};

}  // namespace

Kernel infer_shapes(Kernel kernel) {
  ShapeInference(kernel).run();
  return kernel;
}

}  // namespace kiln::ir
