// A store skips the rows and columns that lie outside its tensor. Going backwards from there shows
// which rows and columns of each tile matter, and a clamp that changes none of those is idle.
#include <algorithm>
#include <optional>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "ir/passes/bounds.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

/// The positions along an axis that matter: none so far, all, or those within the numbered bound.
constexpr int no_positions = -2, all_positions = -1;

struct Demand {
  int rows = no_positions, columns = no_positions;

  friend bool operator==(Demand, Demand) = default;
};

constexpr Demand everything{all_positions, all_positions};

class ClampDropper {
 public:
  ClampDropper(Kernel& kernel, const Specialization& specialization)
      : kernel_(kernel),
        analysis_(kernel, specialization),
        bounds_(kernel, specialization, analysis_, true),
        demands_(kernel.values.size()) {}

  void run(Block& body) {
    // A loop carries demands backwards, one variable in each visit.
    constexpr int most_visits = 16;
    for (int visits = 0; visits == 0 || std::exchange(has_grown_, false); ++visits) {
      if (visits == most_visits) return;
      visit(body);
    }
    std::unordered_map<Value, Value> dropped;
    walk(body, [&](Op& op) {
      if (!is_arithmetic(op.code) || op.operands.size() < 2) return;
      const Shape shape = kernel_.shape(op.result());
      const Demand demand = demands_[op.result()];
      const int number = shape.rows > 1 ? demand.rows : demand.columns;
      if (number < 0 || shape.is_matrix()) return;
      for (Value& operand : op.operands) {
        if (dropped.contains(operand)) operand = dropped[operand];
      }
      const Value same = unclamped(op, stored_[number].bound);
      if (same == no_value || kernel_.shape(same) != shape) return;
      op.code = Opcode::cast;
      op.operands = {dropped[op.result()] = same};
    });
  }

 private:
  struct Stored {
    Bound bound;
    /// Around the store. Its index may differ from one of their iterations to the next.
    std::vector<const Op*> loops;

    friend bool operator==(const Stored&, const Stored&) = default;
  };

  /// The operand that the result equals within the bound.
  [[nodiscard]] Value unclamped(const Op& op, const Bound& bound) const {
    const Value a = op.operands[0];
    const Value b = op.operands[1];
    bool is_idle = false;
    switch (op.code) {
      case Opcode::select: return bounds_.implies(bound, a) ? b : no_value;
      case Opcode::min: is_idle = bounds_.orders(bound, a, b); break;
      case Opcode::max: is_idle = bounds_.orders(bound, b, a); break;
      case Opcode::remainder:
        is_idle = bounds_.is_nonnegative(bound, a) && bounds_.orders(bound, a, b, 1);
        break;
      default: break;
    }
    return is_idle ? a : no_value;
  }

  void need(Value value, Demand demand) {
    const auto join = [](int known, int more, int size) {
      if (more == no_positions) return known;
      return size > 1 && (known == no_positions || known == more) ? more : all_positions;
    };
    const auto [rows, columns] = kernel_.shape(value);
    const Demand before = demands_[value];
    demands_[value] = {join(before.rows, demand.rows, rows),
                       join(before.columns, demand.columns, columns)};
    has_grown_ |= demands_[value] != before;
  }

  Demand demand_of_store(const Op& store) {
    Demand demand = everything;
    for (std::size_t axis = 0; axis < indices_of(store).size(); ++axis) {
      const auto [rows, columns] = kernel_.shape(store.operands[axis]);
      const std::optional<Bound> bound = bounds_.of(store, axis);
      if (!bound || (rows > 1) == (columns > 1)) continue;
      const Stored stored{*bound, loops_};
      const auto number = std::ranges::find(stored_, stored) - stored_.begin();
      if (number == std::ssize(stored_)) stored_.push_back(stored);
      (rows > 1 ? demand.rows : demand.columns) = static_cast<int>(number);
    }
    return demand;
  }

  void visit(const Block& block) {
    for (const Op& op : std::views::reverse(block.ops)) {
      if (!op.blocks.empty()) {
        visit_control(op);
        continue;
      }
      if (op.results.empty()) {
        // Where an index is clamped, other positions may be stored.
        const std::size_t fixed = op.operands.size() - (op.code == Opcode::store ? 1 : 0);
        for (std::size_t i = 0; i < op.operands.size(); ++i)
          need(op.operands[i], i < fixed ? everything : demand_of_store(op));
        continue;
      }
      for (std::size_t i = 0; i < op.operands.size(); ++i)
        need(op.operands[i], demand_on_operand(op, i));
    }
  }

  [[nodiscard]] Demand demand_on_operand(const Op& op, std::size_t i) const {
    const Demand demand = demands_[op.result()];
    if (op.code == Opcode::transpose) return {demand.columns, demand.rows};
    const bool is_dot = op.code == Opcode::dot;
    if (is_row_reduction(op.code) || (is_dot && i == 0)) return {demand.rows, all_positions};
    if (is_column_reduction(op.code) || (is_dot && i == 1)) return {all_positions, demand.columns};
    return is_pointwise(op.code) || is_dot || op.code == Opcode::load ? demand : everything;
  }

  void visit_control(const Op& op) {
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      for (const Block& block : op.blocks) need(block.yields[i], demands_[op.results[i]]);
    }
    if (op.code != Opcode::loop) {
      for (const Block& block : op.blocks) visit(block);
      return need(op.operands[0], everything);
    }
    const LoopView loop{op};
    loops_.push_back(&op);
    visit(loop.body());
    loops_.pop_back();
    need(loop.first(), everything);
    need(loop.end(), everything);
    const auto carried = [&](int number) {
      const bool varies = number >= 0 && std::ranges::count(stored_[number].loops, &op) > 0;
      return varies ? all_positions : number;
    };
    for (std::size_t i = 0; i < loop.variables(); ++i) {
      const Demand inside = demands_[loop.current(i)];
      need(loop.next(i), {carried(inside.rows), carried(inside.columns)});
      need(loop.initial(i), inside);
      need(loop.initial(i), demands_[op.results[i]]);
    }
  }

  Kernel& kernel_;
  IndexAnalysis analysis_;
  Bounds bounds_;
  std::vector<Stored> stored_;
  std::vector<const Op*> loops_;
  std::vector<Demand> demands_;
  bool has_grown_ = false;
};

}  // namespace

Kernel drop_clamps(Kernel kernel, const Specialization& specialization) {
  ClampDropper dropper(kernel, specialization);
  for (Op& stage : kernel.body.ops) {
    if (stage.code == Opcode::grid) dropper.run(stage.blocks[0]);
  }
  return kernel;
}

}  // namespace kiln::ir
