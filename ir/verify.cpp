#include "ir/verify.hpp"

#include <fmt/format.h>

#include <span>

#include "kiln/detail/internal_error.hpp"

namespace kiln::ir {
namespace {

class Verifier {
 public:
  explicit Verifier(const Kernel& kernel) : kernel_(kernel), visible_(kernel.values.size()) {
    for (const Input& input : kernel.inputs) visible_[input.value] = true;
  }

  void check(const Block& block, const Op& owner) {
    show(block.arguments, true, owner);
    for (const Op& op : block.ops) {
      use(op.operands, op);
      for (const Block& inner : op.blocks) check(inner, op);
      check_types(op);
      show(op.results, true, op);
    }
    use(block.yields, owner);
    for (const Op& op : block.ops) show(op.results, false, op);
    show(block.arguments, false, owner);
  }

 private:
  static void require(bool holds, const Op& op, std::string_view what) {
    if (holds) return;
    throw detail::InternalError(
        fmt::format("{}: '{}' {}", op.location.to_string(), info(op.code).spelling, what));
  }

  void show(std::span<const Value> values, bool is_visible, const Op& op) {
    for (const Value value : values) {
      require(visible_[value] != is_visible, op, "defines a value again");
      visible_[value] = is_visible;
    }
  }

  void use(std::span<const Value> values, const Op& op) const {
    for (const Value value : values) {
      require(value < visible_.size() && visible_[value], op, "uses a value that is not defined");
    }
  }

  void alike(std::span<const Value> a, std::span<const Value> b, const Op& op) const {
    require(a.size() == b.size(), op, "passes on the wrong number of values");
    for (std::size_t i = 0; i < a.size(); ++i) {
      require(kernel_.type(a[i]) == kernel_.type(b[i]), op, "changes the type of a value");
    }
  }

  void check_types(const Op& op) const {
    if (op.code == Opcode::branch) {
      require(kernel_.type(op.operands[0]) == DType::boolean, op, "needs a bool");
      for (const Block& arm : op.blocks) alike(arm.yields, op.results, op);
    } else if (op.code == Opcode::loop) {
      const std::span<const Value> operands = op.operands;
      alike(operands.subspan(1), op.blocks[0].arguments, op);
      alike(operands.subspan(2), op.results, op);
      alike(op.blocks[0].yields, op.results, op);
    } else if (op.code == Opcode::each) {
      alike(op.blocks[0].yields, op.results, op);
    } else if (op.code == Opcode::constant) {
      require(kernel_.type(op.result()) == op.literal.dtype, op, "holds another type");
    } else if (is_arithmetic(op.code) && info(op.code).notation != Notation::special) {
      check_arithmetic(op);
    }
  }

  void check_arithmetic(const Op& op) const {
    require(op.operands.size() == info(op.code).arity, op, "has the wrong number of operands");
    const Type type = kernel_.type(op.operands.back());
    require(info(op.code).accepts.contains(kernel_.possible_dtypes(type)), op, "refuses its type");
    for (std::size_t i = 0; i < op.operands.size(); ++i) {
      const Type wanted = op.code == Opcode::select && i == 0 ? DType::boolean : type;
      require(kernel_.type(op.operands[i]) == wanted, op, "mixes types");
    }
    require(kernel_.type(op.result()) == (is_comparison(op.code) ? DType::boolean : type), op,
            "gives the wrong type");
  }

  const Kernel& kernel_;
  std::vector<bool> visible_;
};

}  // namespace

void verify(const Kernel& kernel) { Verifier(kernel).check(kernel.body, {}); }

}  // namespace kiln::ir
