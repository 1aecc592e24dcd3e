#include <fmt/format.h>

#include <utility>

#include "ir/builder.hpp"
#include "ir/limits.hpp"
#include "ir/passes/passes.hpp"
#include "ir/passes/shape_rules.hpp"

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
      if (is_selection(op)) {
        convert_to_selects(op, builder);
        return true;
      }
      if (op.code == Opcode::sum_to) {
        expand_sum(op, builder);
        return true;
      }
      if (op.code == Opcode::branch || op.code == Opcode::loop) widen_passed_values(op, builder);
      return false;
    });
  }

 private:
  [[nodiscard]] Shape shape(Value value) const { return kernel_.shape(value); }

  /// An `if` on a tile, which chooses between its arms element by element.
  [[nodiscard]] bool is_selection(const Op& op) const {
    return op.code == Opcode::branch && shape(op.operands[0]).is_tile();
  }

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

  void infer(const Op& op) {
    if (op.blocks.empty() && !op.results.empty())
      return grow(op.result(),
                  result_shape(kernel_, op, [&](std::size_t i) { return size(op, i); }));
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      for (const Block& block : op.blocks) grow(op.results[i], shape(block.yields[i]));
      if (op.code == Opcode::branch) grow(op.results[i], shape(op.operands[0]));
      if (op.code != Opcode::loop) continue;
      grow(op.results[i], shape(op.operands[i + 2]));
      grow(op.blocks[0].arguments[i + 1], shape(op.results[i]));
    }
  }

  void require_repeats_to(const Op& op, Value value, Shape whole) const {
    const Shape part = shape(value);
    if (part.repeats_to(whole)) return;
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
         fmt::format("'{}' needs a scalar, but got a tile of {}",
                     op.is_while ? "while" : info(op.code).spelling, text_of(all)),
         "reduce the tile first");
  }

  /// Both arms are computed for every element, which only arithmetic can afford.
  void check_selection(const Op& op) const {
    const Value condition = op.operands[0];
    const auto is_more_than_arithmetic = [](const Op& inner) {
      return !is_arithmetic(inner.code) && inner.code != Opcode::branch;
    };
    if (contains(op, is_more_than_arithmetic)) {
      fail(op.location,
           fmt::format("'if' needs a scalar, but got a tile of {}", text_of(shape(condition))),
           "only arithmetic may stand under an 'if' on a tile; mask an access with 'where'");
    }
    for (const Value result : op.results) require_repeats_to(op, condition, shape(result));
  }

  static void check_size(const Op& op, Shape shape) {
    if (std::int64_t{shape.rows} * shape.columns <= limits::tile_size) return;
    fail(op.location,
         fmt::format("a tile of {} has more than {} elements", text_of(shape), limits::tile_size));
  }

  void check(const Op& op) const {
    // A gather's tile need not meet its indices.
    const auto operands = std::span(op.operands).subspan(op.code == Opcode::gather ? 1 : 0);
    if (!op.blocks.empty() || op.code == Opcode::print || op.code == Opcode::assertion) {
      if (is_selection(op)) {
        check_selection(op);
      } else {
        require_scalars(op, op.code == Opcode::loop ? operands.first(2) : operands);
        if (op.is_while) require_scalars(op, std::span(op.results).first(1));
      }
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
    check_size(op, whole);
    if (op.code == Opcode::scatter_add) check_size(op, shape(op.result()));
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
          constant(grid, grid.operands[rank + i], fmt::format("'{}'", name_of(knob)), 0,
                   knob == Knob::blocks ? most_blocks : 16);
      switch (knob) {
        case Knob::warps: grid.schedule.warps = setting; break;
        case Knob::stages: grid.schedule.stages = setting; break;
        case Knob::occupancy: grid.schedule.occupancy = std::max(setting, 1); break;
        case Knob::blocks: grid.schedule.blocks = setting; break;
        case Knob::overlap: grid.schedule.overlap = setting != 0; break;
        case Knob::ping_pong: grid.schedule.ping_pong = setting != 0; break;
        case Knob::persistent: grid.schedule.persistent = setting != 0; break;
        case Knob::left_in_registers: grid.schedule.left_in_registers = setting != 0; break;
        case Knob::multicast: grid.schedule.multicast = setting != 0; break;
        case Knob::balanced: grid.schedule.balanced = setting != 0; break;
      }
    }
    grid.operands.resize(rank);
    grid.knobs.clear();
  }

  static void convert_to_selects(Op& branch, Builder& builder) {
    for (Block& arm : branch.blocks) {
      for (Op& op : arm.ops) builder.add(op.code) = std::move(op);
    }
    for (std::size_t i = 0; i < branch.results.size(); ++i) {
      builder.apply(Opcode::select,
                    {branch.operands[0], branch.blocks[0].yields[i], branch.blocks[1].yields[i]});
      builder.rename_last(branch.results[i]);
    }
  }

  void expand_sum(const Op& op, Builder& builder) {
    const Shape to = shape(op.result());
    Value value = op.operands[0];
    const auto sum = [&](Opcode code, Shape result) {
      value = builder.apply(code, {value});
      kernel_.values[value].shape = result;
    };
    if (shape(value).columns > to.columns) sum(Opcode::row_sum, {shape(value).rows, 1});
    if (shape(value).rows > to.rows) sum(Opcode::column_sum, {1, shape(value).columns});
    widen(value, to, builder);
    builder.add(Opcode::cast, kernel_.type(value), {value});
    builder.rename_last(op.result());
  }

  void widen(Value& value, Shape to, Builder& builder) {
    if (shape(value) != to) value = builder.broadcast(value, to);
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
