#include <cmath>
#include <optional>
#include <utility>

#include "ir/passes/passes.hpp"
#include "ir/passes/precision.hpp"
#include "ir/passes/rewriter.hpp"

namespace kiln::ir {
namespace {

class Reassociator {
 public:
  explicit Reassociator(Kernel& kernel)
      : kernel_(kernel),
        is_from_dot_(computed_from_dots(kernel, floats | quarters)),
        rewriter_(kernel, [this](Op& op) { return apply(op); }) {}

  void run() { rewriter_.run(); }

 private:
  /// tile * factor
  struct Product {
    Value tile, factor;
  };

  [[nodiscard]] const Definitions& definitions() const { return rewriter_.definitions(); }

  /// Only a tile from a dot counts, whose last bits differ between targets anyway. Whatever this
  /// pass makes is one.
  [[nodiscard]] std::optional<Product> product(Value value) const {
    const Definitions::Definition& made = definitions()[value];
    if (made.code != Opcode::multiply || kernel_.dtype(value) != DType::f32) return std::nullopt;
    const Product found{made.operands[0], made.operands[1]};
    const bool counts = (found.tile >= is_from_dot_.size() || is_from_dot_[found.tile]) &&
                        kernel_.shape(found.tile).columns > 1 &&
                        !kernel_.shape(found.factor).is_tile();
    return counts ? std::optional(found) : std::nullopt;
  }

  /// Whether it is an infinity, which a positive factor leaves as it is.
  [[nodiscard]] bool is_unscaled_by(Value value, Value factor) const {
    const std::optional<Scalar> constant = definitions().constant(value);
    return constant && std::isinf(constant->to_double()) && definitions().is_positive(factor);
  }

  bool define(Value value, Value tile, Value factor) {
    return rewriter_.replace(value, rewriter_.make(Opcode::multiply, {tile, factor}));
  }

  bool apply(Op& op) {
    switch (op.code) {
      case Opcode::select: return pass_select(op);
      case Opcode::branch: return pass_branch(op);
      case Opcode::row_max: return pass_maximum(op);
      case Opcode::fast_divide: return multiply_by_reciprocal(op);
      case Opcode::add:
      case Opcode::fma: return fuse_block_scales(op) || fuse(op);
      default: return false;
    }
  }

  /// A division takes three products, two of them for divisors that have no reciprocal. Here the
  /// tile's own factor can scale those into range.
  bool multiply_by_reciprocal(const Op& op) {
    const std::optional<Product> x = product(op.operands[0]);
    const Value divisor = op.operands[1];
    if (!x || kernel_.shape(divisor).is_tile()) return false;
    const auto number = [&](double value) {
      return rewriter_.constant(Scalar::from_double(DType::f32, value));
    };
    const auto times = [&](Value a, Value b) { return rewriter_.make(Opcode::multiply, {a, b}); };
    const Value size = rewriter_.make(Opcode::abs, {divisor});
    const Value is_tiny = rewriter_.make(Opcode::less, {size, number(0x1p-126)});
    const Value scale = rewriter_.make(Opcode::select, {is_tiny, number(0x1p24), number(1)});
    const Value reciprocal = rewriter_.make(Opcode::divide, {number(1), times(divisor, scale)});
    return define(op.result(), times(x->tile, times(x->factor, scale)), reciprocal);
  }

  bool pass_select(const Op& op) {
    const std::optional<Product> x = product(op.operands[1]);
    if (!x) return false;
    Value other = op.operands[2];
    if (const std::optional<Product> y = product(other); y && y->factor == x->factor) {
      other = y->tile;
    } else if (!is_unscaled_by(other, x->factor)) {
      return false;
    }
    return define(op.result(), rewriter_.make(Opcode::select, {op.operands[0], x->tile, other}),
                  x->factor);
  }

  bool pass_branch(Op& op) {
    std::vector<std::pair<Value, Product>> passed;
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      const std::optional<Product> x = product(op.blocks[0].yields[i]);
      const std::optional<Product> y = product(op.blocks[1].yields[i]);
      if (!x || !y || x->factor != y->factor) continue;
      op.blocks[0].yields[i] = x->tile;
      op.blocks[1].yields[i] = y->tile;
      const Value tile = kernel_.new_value_like(op.results[i]);
      passed.push_back({std::exchange(op.results[i], tile), {tile, x->factor}});
    }
    rewriter_.keep(std::move(op));
    for (const auto& [value, x] : passed) define(value, x.tile, x.factor);
    return true;
  }

  bool pass_maximum(const Op& op) {
    const std::optional<Product> x = product(op.operands[0]);
    if (!x || !definitions().is_positive(x->factor)) return false;
    const Value maximum = rewriter_.make({.code = op.code, .operands = {x->tile}}, DType::f32,
                                         kernel_.shape(op.result()));
    return define(op.result(), maximum, x->factor);
  }

  /// A dot of 8-bit floats, and the product of the scales of any shapes that it is multiplied by.
  std::optional<Product> scaled_dot(Value a, Value b, int scales = 1) {
    constexpr int most_scales = 3;
    for (const auto& [tile, factor] : {Product{a, b}, Product{b, a}}) {
      const Definitions::Definition& made = definitions()[tile];
      if (!rewriter_.is_temporary(tile)) continue;
      if (made.code == Opcode::dot && is_quarter(kernel_.dtype(made.operands[0])))
        return Product{tile, factor};
      if (made.code != Opcode::multiply || scales == most_scales) continue;
      if (const auto inner = scaled_dot(made.operands[0], made.operands[1], scales + 1))
        return Product{inner->tile, rewriter_.make(Opcode::multiply, {inner->factor, factor})};
    }
    return std::nullopt;
  }

  /// Such a dot's sum is added to its total by an `fma` anyway, which takes the scales at no cost.
  bool fuse_block_scales(Op& op) {
    const std::vector<Value> in = op.operands;
    for (std::size_t side = 0; side < (op.code == Opcode::add ? 2 : 1); ++side) {
      const Definitions::Definition& made = definitions()[in[side]];
      const Value addend = op.code == Opcode::add ? in[1 - side] : in[2];
      if (!kernel_.shape(addend).is_matrix()) continue;
      std::optional<Product> x;
      if (op.code == Opcode::fma) {
        x = scaled_dot(in[0], in[1]);
      } else if (made.code == Opcode::multiply && rewriter_.is_temporary(in[side])) {
        x = scaled_dot(made.operands[0], made.operands[1]);
      }
      if (!x) continue;
      op.code = Opcode::fma;
      op.operands = {x->tile, x->factor, addend};
      rewriter_.keep(std::move(op));
      return true;
    }
    return false;
  }

  /// A subtraction is never fused, so that `s - row_max(s)` is 0 at the maximum.
  bool fuse(const Op& op) {
    const std::vector<Value>& in = op.operands;
    std::optional<Product> x = product(in[0]);
    Value addend = in.back();
    if (!x && op.code == Opcode::add) {
      x = product(in[1]);
      addend = in[0];
    }
    if (!x || (op.code == Opcode::fma && kernel_.shape(in[1]).is_tile())) return false;
    if (op.code == Opcode::add && is_unscaled_by(addend, x->factor))
      return define(op.result(), rewriter_.make(Opcode::add, {x->tile, addend}), x->factor);
    // Adding a mask's constant to a product that is kept anyway would keep its tile alive too.
    if (op.code == Opcode::add && definitions().constant(addend) && !rewriter_.is_temporary(in[0]))
      return false;
    if (op.code == Opcode::fma) x->factor = rewriter_.make(Opcode::multiply, {x->factor, in[1]});
    const Value fused = kernel_.new_value_like(op.result());
    rewriter_.keep({.code = Opcode::fma,
                    .operands = {x->tile, x->factor, addend},
                    .results = {fused},
                    .location = op.location});
    return rewriter_.replace(op.result(), fused);
  }

  Kernel& kernel_;
  std::vector<bool> is_from_dot_;
  Rewriter rewriter_;
};

}  // namespace

Kernel reassociate(Kernel kernel) {
  Reassociator(kernel).run();
  return kernel;
}

}  // namespace kiln::ir
