// Sizes may follow from shapes, and shapes from sizes, so this works both out side by side. It
// folds only what `simplify` folds afterwards, and leaves all other errors to `infer_shapes`.
#include <algorithm>
#include <array>
#include <optional>
#include <unordered_map>
#include <utility>

#include "ir/evaluate.hpp"
#include "ir/limits.hpp"
#include "ir/passes/passes.hpp"
#include "ir/passes/shape_rules.hpp"

namespace kiln::ir {
namespace {

class ShapeQueries {
 public:
  explicit ShapeQueries(Kernel& kernel) : kernel_(kernel), constants_(kernel.values.size()) {}

  void run() {
    settle();
    // A loop's variable never shrinks, so it may have kept a size that came from an early answer.
    is_checking_ = true;
    settle();
    walk(kernel_.body, [&](Op& op) {
      if (!is_shape_query(op.code)) return;
      const Answer& answer = answers_[op.result()];
      if (answer.size != answer.found) refuse(op);
      op = {.results = op.results,
            .location = op.location,
            .literal = Scalar::from_integer(DType::i32, answer.size)};
    });
    forget_shapes();
  }

 private:
  struct Answer {
    int size = 1, found = 1, changes = 0;
  };

  [[noreturn]] static void refuse(const Op& query) {
    fail(query.location, "this size is needed to work out the shape that it is taken from",
         "give the loop's variable its shape before the loop, with 'broadcast'");
  }

  void forget_shapes() {
    for (ValueInfo& value : kernel_.values) value.shape = {};
  }

  void settle() {
    forget_shapes();
    for (has_grown_ = true; std::exchange(has_grown_, false);) visit(kernel_.body);
  }

  void set(Value value, Shape shape, std::optional<Scalar> constant = {}) {
    kernel_.values[value].shape = shape;
    constants_[value] = constant;
  }
  void copy(Value to, Value from) { set(to, kernel_.shape(from), constants_[from]); }

  void visit(const Block& block) {
    for (const Op& op : block.ops) {
      if (op.code == Opcode::branch) {
        visit_branch(op);
      } else if (op.code == Opcode::loop) {
        visit_loop(op);
      } else if (!op.blocks.empty()) {
        visit(op.blocks[0]);
      } else if (is_shape_query(op.code)) {
        answer(op);
      } else if (!op.results.empty()) {
        visit_operation(op);
      }
    }
  }

  void visit_branch(const Op& op) {
    if (const std::optional<Scalar> condition = constants_[op.operands[0]]) {
      const Block& taken = op.blocks[condition->bits != 0 ? 0 : 1];
      visit(taken);
      for (std::size_t i = 0; i < op.results.size(); ++i) copy(op.results[i], taken.yields[i]);
      return;
    }
    for (const Block& arm : op.blocks) visit(arm);
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      set(op.results[i], kernel_.shape_of_all(std::array{op.operands[0], op.blocks[0].yields[i],
                                                         op.blocks[1].yields[i]}));
    }
  }

  void visit_loop(const Op& op) {
    const LoopView loop{op};
    const auto grow = [&](std::size_t i, Value by) {
      const Shape before = kernel_.shape(loop.current(i));
      for (const Value value : {loop.current(i), op.results[i]})
        set(value, before | kernel_.shape(by));
      return kernel_.shape(op.results[i]) != before;
    };
    for (std::size_t i = 0; i < loop.variables(); ++i) grow(i, loop.initial(i));
    visit(loop.body());
    for (std::size_t i = 0; i < loop.variables(); ++i) has_grown_ |= grow(i, loop.next(i));
  }

  void answer(const Op& query) {
    constexpr int most_changes = 16;
    const auto [rows, columns] = kernel_.shape(query.operands[0]);
    Answer& answer = answers_[query.result()];
    answer.found = query.code == Opcode::rows_of ? rows : columns;
    if (!is_checking_ && std::exchange(answer.size, answer.found) != answer.found &&
        ++answer.changes > most_changes) {
      refuse(query);
    }
    set(query.result(), {}, Scalar::from_integer(DType::i32, answer.size));
  }

  void visit_operation(const Op& op) {
    if (op.code == Opcode::constant) return set(op.result(), {}, op.literal);
    if (op.code == Opcode::select) {
      if (const std::optional<Scalar> condition = constants_[op.operands[0]])
        return copy(op.result(), op.operands[condition->bits != 0 ? 1 : 2]);
    }
    const auto size = [&](std::size_t i) {
      const WideInt number = constants_[op.operands[i]].value_or(Scalar{}).to_integer();
      return static_cast<int>(std::clamp<WideInt>(number, 1, limits::tile_size));
    };
    set(op.result(), result_shape(kernel_, op, size), folded(op));
  }

  [[nodiscard]] std::optional<Scalar> folded(const Op& op) const {
    if (!is_arithmetic(op.code)) return std::nullopt;
    std::array<std::uint64_t, 3> bits{};
    for (std::size_t i = 0; i < op.operands.size(); ++i) {
      const std::optional<Scalar>& constant = constants_[op.operands[i]];
      if (!constant) return std::nullopt;
      bits[i] = constant->bits;
    }
    const DType dtype = kernel_.dtype(op.result());
    const Evaluator evaluate = evaluator(op.code, kernel_.dtype(op.operands.back()), dtype);
    return Scalar{dtype, evaluate(bits[0], bits[1], bits[2])};
  }

  Kernel& kernel_;
  std::vector<std::optional<Scalar>> constants_;
  std::unordered_map<Value, Answer> answers_;
  bool has_grown_ = false, is_checking_ = false;
};

}  // namespace

Kernel answer_shape_queries(Kernel kernel) {
  bool has_queries = false;
  walk(kernel.body, [&](const Op& op) { has_queries |= is_shape_query(op.code); });
  if (!has_queries) return kernel;
  ShapeQueries(kernel).run();
  return simplify(std::move(kernel));
}

}  // namespace kiln::ir
