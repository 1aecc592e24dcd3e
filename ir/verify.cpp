#include "ir/verify.hpp"

#include <fmt/format.h>

#include <span>

#include "ir/tile_access.hpp"
#include "kiln/detail/internal_error.hpp"

namespace kiln::ir {

void require(bool holds, const Op& op, std::string_view what) {
  if (holds) return;
  throw detail::InternalError(
      fmt::format("{}: '{}' {}", op.location.to_string(), info(op.code).spelling, what));
}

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
      require(!op.is_while || (!op.results.empty() && kernel_.type(op.result()) == DType::boolean),
              op, "has lost its condition");
    } else if (op.code == Opcode::gather || op.code == Opcode::scatter_add) {
      check_indexed_tile(op);
    } else if (op.code == Opcode::each) {
      alike(op.blocks[0].yields, op.results, op);
    } else if (op.code == Opcode::constant) {
      require(kernel_.type(op.result()) == op.literal.dtype, op, "holds another type");
    } else if (op.code == Opcode::dot) {
      check_dot(op);
    } else if (op.code == Opcode::load || op.code == Opcode::store) {
      check_indexed_access(op);
    } else if (op.code == Opcode::read || op.code == Opcode::write) {
      check_lowered_access(op);
    } else if (is_arithmetic(op.code) && info(op.code).notation != Notation::special) {
      check_arithmetic(op);
    }
  }

  void check_dot(const Op& op) const {
    const bool may_have_scale = op.attributes.layout >= 0;
    require(op.operands.size() == 3 || (may_have_scale && op.operands.size() == 4), op,
            "has the wrong number of operands");
    const Type left = kernel_.type(op.operands[0]);
    const Type right = kernel_.type(op.operands[1]);
    const DTypeSet both = kernel_.possible_dtypes(left) | kernel_.possible_dtypes(right);
    const bool widens = may_have_scale && left == DType::f16 && is_quarter(right.dtype);
    require(left == right || may_mix_in_dot(both) || widens, op, "mixes types");
    require(info(op.code).accepts.contains(both), op, "refuses its type");
    const DType sum = integers.contains(both) ? DType::i32 : DType::f32;
    require(kernel_.type(op.operands[2]) == sum && kernel_.type(op.result()) == sum, op,
            "must sum integers in i32, and floats in f32");
  }

  void check_indexed_tile(const Op& op) const {
    require(op.operands.size() == info(op.code).arity, op, "has the wrong number of operands");
    alike(std::span(op.operands).first(1), op.results, op);
    for (const Value index : std::span(op.operands).subspan(1)) {
      require(integers.contains(kernel_.possible_dtypes(kernel_.type(index))), op,
              "needs integers as indices");
    }
  }

  void check_indexed_access(const Op& op) const {
    const auto number = static_cast<std::size_t>(op.parameter);
    require(number < kernel_.parameters.size() && kernel_.parameters[number].is_tensor(), op,
            "names no tensor");
    const Parameter& tensor = kernel_.parameters[number];
    const bool is_store = op.code == Opcode::store;
    const std::size_t rank = tensor.is_erased ? 1 : tensor.rank();
    require(op.operands.size() == rank + (op.is_masked ? 1 : 0) + (is_store ? 1 : 0), op,
            "needs one index for each axis");
    for (const Value index : indices_of(op)) {
      require(integers.contains(kernel_.possible_dtypes(kernel_.type(index))), op,
              "needs integers as indices");
    }
    require(!op.is_masked || kernel_.type(op.operands[rank]) == DType::boolean, op, "needs a bool");
    require(!is_store || tensor.is_written, op, "writes a tensor that is only read");
    require(!is_store || op.results.empty() ||
                (op.is_atomic && kernel_.type(op.result()) == tensor.type),
            op, "cannot give this result");
    require(kernel_.type(is_store ? op.operands.back() : op.result()) == tensor.type, op,
            "has another type than its tensor");
  }

  void check_lowered_access(const Op& op) const {
    require(op.operands.size() >= info(op.code).arity, op, "has the wrong number of operands");
    const TileAccess access(op);
    require(kernel_.type(access.address()) == DType::u64 &&
                kernel_.type(access.offset()) == DType::i64 &&
                kernel_.type(access.mask()) == DType::boolean,
            op, "needs an address, an offset and a mask");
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

void check_control_shapes(const Kernel& kernel, const Op& op) {
  const std::size_t own = op.code == Opcode::loop ? 2 : op.operands.size();
  require(!kernel.shape_of_all(std::span(op.operands).first(own)).is_tile(), op, "needs a scalar");
  for (std::size_t i = 0; i < op.results.size(); ++i) {
    const auto check = [&](Value value) {
      require(kernel.shape(value) == kernel.shape(op.results[i]), op,
              "changes the shape of a value");
    };
    for (const Block& block : op.blocks) check(block.yields[i]);
    if (op.code != Opcode::loop) continue;
    check(LoopView{op}.initial(i));
    check(LoopView{op}.current(i));
  }
}

/// What the operands make of the result. A size that is a constant's value is taken as given.
Shape expected_shape(const Kernel& kernel, const Op& op) {
  const Shape all = kernel.shape_of_all(inputs_of(op));
  if (is_row_reduction(op.code)) return {all.rows, 1};
  if (is_column_reduction(op.code)) return {1, all.columns};
  switch (op.code) {
    case Opcode::row_index: return {kernel.shape(op.result()).rows, 1};
    case Opcode::column_index: return {1, kernel.shape(op.result()).columns};
    case Opcode::broadcast:
    case Opcode::sum_to:
    case Opcode::scatter_add:
    case Opcode::columns_below: return kernel.shape(op.result());
    case Opcode::gather: return kernel.shape(op.operands[1]) | kernel.shape(op.operands[2]);
    case Opcode::transpose: return all.transposed();
    case Opcode::dot:
      return {kernel.shape(op.operands[0]).rows, kernel.shape(op.operands[1]).columns};
    default: return all;
  }
}

void check_shapes(const Kernel& kernel, const Op& op) {
  if (!op.blocks.empty()) return check_control_shapes(kernel, op);
  const Shape whole = expected_shape(kernel, op);
  require(op.results.empty() || kernel.shape(op.result()) == whole, op, "gives the wrong shape");
  if (op.code == Opcode::transpose || op.code == Opcode::scatter_add || is_reduction(op.code))
    return;
  const bool is_dot = op.code == Opcode::dot;
  require(!is_dot || kernel.shape(op.operands[0]).columns == kernel.shape(op.operands[1]).rows, op,
          "has factors of different depths");
  const std::size_t sources = op.code == Opcode::gather ? 1 : 0;
  for (const Value operand : inputs_of(op).subspan(is_dot ? 2 : sources))
    require(kernel.shape(operand).repeats_to(whole), op, "mixes shapes");
}

}  // namespace

void verify(const Kernel& kernel) { Verifier(kernel).check(kernel.body, {}); }

void verify_shapes(const Kernel& kernel) {
  walk(kernel.body, [&](const Op& op) { check_shapes(kernel, op); });
}

}  // namespace kiln::ir
