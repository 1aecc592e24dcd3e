#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "tests/random/tiled/generator.hpp"

namespace kiln::test::tiled {

Generator::Expression Generator::as(DType dtype, Expression expression) {
  if (expression.dtype == dtype) return expression;
  if (ir::is_half(dtype)) expression = below(256, expression);
  if (ir::is_quarter(dtype)) expression = below(8, expression);
  if (dtype == DType::i8) expression = below(127, expression);
  expression.text = fmt::format("{}({})", name_of(dtype), expression.text);
  expression.dtype = dtype;
  return expression;
}

// Unlike a clamp, a remainder keeps a wrong value wrong.
Generator::Expression Generator::below(int bound, Expression expression) {
  if (expression.bound <= bound) return expression;
  const int divisor = bound == 1 ? 2 : (bound - 1) | 1;
  return {fmt::format("(i32({}) % {})", expression.text, divisor), DType::i32, expression.shape,
          divisor - 1};
}

Generator::Expression Generator::filling(Shape shape, Expression expression) {
  if (std::exchange(expression.shape, shape) != shape) {
    expression.text =
        fmt::format("broadcast({}, {}, {})", expression.text, shape.rows, shape.columns);
  }
  return expression;
}

Generator::Expression Generator::transposed(Expression expression) {
  expression.text = fmt::format("transpose({})", expression.text);
  expression.shape = expression.shape.transposed();
  return expression;
}

Generator::Shape Generator::any_shape() {
  Shape shape{dice_.one_in(2) ? sizes_[0] : dice_.pick(sizes_), dice_.pick(sizes_)};
  if (dice_.one_in(8)) shape.rows = 1;
  if (dice_.one_in(8)) shape.columns = 1;
  return shape;
}

DType Generator::or_quarter(DType dtype) {
  if (seed_ < first_seed_with_quarters || dice_.one_in(2)) return dtype;
  return dice_.pick(ir::quarters.members());
}

Generator::Expression Generator::value(Shape shape, int depth) {
  std::vector<Expression> known;
  for (const Expression& each : scope_.values) {
    if (each.shape == shape) known.push_back(each);
  }
  for (const Expression& each : scope_.variables) {
    // An accumulator that something else reads leaves the fast paths.
    if (each.shape == shape && (scope_.loops.empty() || is_odd())) known.push_back(each);
  }
  if (!known.empty() && dice_.one_in(2)) return dice_.pick(known);
  const int choice = depth > 0 && parameters_.size() < 24 ? dice_.between(0, 9) : 0;
  if (choice < 2) {
    const DType dtype = dice_.pick({half_, half_, DType::f32, DType::f32, DType::i32, DType::i8});
    return load(shape, or_quarter(dtype));
  }
  if (choice == 2 && shape.is_tile()) return let(transposed(value(shape.transposed(), depth - 1)));
  if (choice < 7 && (shape.rows == 1 || shape.columns == 1)) return let(reduction(shape, depth));
  if (choice < 6 && dots_ < 4) return let(dot(shape, depth));
  const Expression computed = arithmetic(shape, depth);
  const Expression result = let(as(or_quarter(computed.dtype), computed));
  return variants_.one_in(4) ? let(rearranged(result)) : result;
}

Generator::Expression Generator::rearranged(Expression tile) {
  const auto index = [&](int size, bool is_row) {
    const std::string own = index_tile(size, is_row);
    return own + variants_.pick({"", "", " + 1", " - 5", " ^ 2", " / 2", " * 2", " - one"});
  };
  const auto [rows, columns] = tile.shape;
  const std::string row = index(rows, true);
  const std::string column = index(columns, false);
  if (variants_.one_in(8)) {
    tile.text = fmt::format("{}_scan({}, max)", variants_.pick({"row", "column"}), tile.text);
  } else {
    tile.text = fmt::format("{}[{}, {}]", tile.text, row, column);
  }
  return tile;
}

Generator::Expression Generator::repeating(Shape shape, int depth) {
  if (dice_.one_in(4)) shape.rows = 1;
  if (dice_.one_in(4)) shape.columns = 1;
  return value(shape, depth);
}

Generator::Expression Generator::arithmetic(Shape shape, int depth) {
  const DType dtype = dice_.one_in(4) ? DType::i32 : DType::f32;
  const Expression a = as(dtype, below(term_bound, value(shape, depth - 1)));
  Expression b{
      fmt::format("({} - {})", index_tile(shape.rows, true), index_tile(shape.columns, false)),
      DType::i32, shape, 128};
  if (!dice_.one_in(5)) b = repeating(shape, depth - 1);
  b = as(dtype, below(128, b));
  const auto make = [&](std::string text, int bound) {
    return Expression{std::move(text), dtype, shape, bound};
  };
  const int larger = std::max(a.bound, b.bound);
  switch (dice_.between(0, 5)) {
    case 0: return make(fmt::format("({} + {})", a.text, b.text), a.bound + b.bound);
    case 1: return make(fmt::format("({} - abs({}))", a.text, b.text), a.bound + b.bound);
    case 2: return make(fmt::format("({} * {})", a.text, b.text), a.bound * b.bound);
    case 3:
      return make(fmt::format("{}({}, {})", dice_.pick({"min", "max"}), a.text, b.text), larger);
    default:
      return make(fmt::format("select({}, {}, {})", mask(shape, depth - 1), a.text, b.text),
                  larger);
  }
}

Generator::Expression Generator::reduction(Shape shape, int depth) {
  const bool along_row = shape.is_tile() ? shape.columns == 1 : dice_.one_in(2);
  const int length = dice_.pick(sizes_);
  const Shape whole = along_row ? Shape{shape.rows, length} : Shape{length, shape.columns};
  const DType dtype = dice_.one_in(3) ? DType::i32 : DType::f32;
  const Expression source = as(dtype, below(term_bound, value(whole, depth - 1)));
  const std::string_view how = dice_.pick({"sum", "sum", "max", "min"});
  const std::string call = how != "sum" && variants_.one_in(8)
                               ? fmt::format("reduce({}, {})", source.text, how)
                               : fmt::format("{}({})", how, source.text);
  return {fmt::format("{}_{}", along_row ? "row" : "column", call), dtype, shape,
          source.bound * (how == "sum" ? length : 1)};
}

Generator::Expression Generator::factor(Shape shape, DType dtype, int depth) {
  std::vector<Expression> known;
  for (const Expression& each : scope_.values) {
    if (each.shape == shape) known.push_back(each);
    if (each.shape == shape.transposed() && dice_.one_in(3)) known.push_back(transposed(each));
  }
  if (!known.empty() && !dice_.one_in(3)) return as(dtype, below(5, dice_.pick(known)));
  const int choice = dice_.between(0, 9);
  if (choice < 2 && depth > 1) return as(dtype, below(5, value(shape, depth - 1)));
  if (choice < 4) return transposed(load(shape.transposed(), dtype));
  if (choice == 4) return as(dtype, load(shape, or_quarter(dice_.pick({DType::i8, DType::f32}))));
  if (!is_odd() || !shape.is_tile()) return load(shape, dtype);
  // Eight rows to a word, as in a quantized matrix.
  const std::string rows = index_tile(shape.rows, true);
  const Counter step = counter();
  const int words = (shape.rows + 7) / 8;
  const std::vector<Subscript> part{
      {fmt::format("({} * {} + {}) / 8", step.text, 8 * words, rows), step.count * words},
      subscript(shape.columns, false)};
  const std::string tensor = declare(array_for(DType::i32, part, 0, (1 << 30) - 1), "");
  return as(dtype, {fmt::format("((({}[{}] >> ({} % 8 * 4)) & 7) - 4)", tensor, joined(part), rows),
                    DType::i32, shape, 4});
}

Generator::Expression Generator::dot(Shape shape, int depth, const std::string& addend) {
  ++dots_;
  if (seed_ >= first_typed_seed && !dice_.one_in(6)) {
    Expression product = typed_dot(shape, depth);
    if (!addend.empty()) product.text = fmt::format("({} + {})", addend, product.text);
    return product;
  }
  const int length = dice_.pick(sizes_);
  const DType dtype = is_odd() && shape.size() * length <= 1 << 18 ? DType::f32 : half_;
  // Attention's second dot takes its first.
  const bool is_second = depth > 2 && dots_ < 4 && dice_.one_in(3);
  const Expression a = is_second ? as(dtype, below(5, let(dot({shape.rows, length}, depth - 1))))
                                 : factor({shape.rows, length}, dtype, depth);
  const Expression b = factor({length, shape.columns}, dtype, depth - 1);
  return {fmt::format("dot({}, {}{}{})", a.text, b.text, addend.empty() ? "" : ", ", addend),
          DType::f32, shape, a.bound * b.bound * length};
}

Generator::Expression Generator::typed_dot(Shape shape, int depth) {
  const int length = dice_.pick(sizes_);
  const DType left = dice_.pick({DType::i8, DType::f8e4m3, DType::f8e5m2, DType::f32});
  const DType right = ir::is_quarter(left) ? dice_.pick({DType::f8e4m3, DType::f8e5m2}) : left;
  const bool is_second = depth > 2 && dots_ < 4 && dice_.one_in(3);
  const Expression a = is_second ? as(left, below(5, let(dot({shape.rows, length}, depth - 1))))
                                 : factor({shape.rows, length}, left, depth);
  const Expression b = factor({length, shape.columns}, right, depth - 1);
  const char* rounding = left == DType::f32 && !dice_.one_in(3) ? "tf32" : "";
  std::string text = fmt::format("f32(dot({0}({1}), {0}({2})))", rounding, a.text, b.text);
  if (dice_.one_in(3))
    text = fmt::format("({} * {})", text, as(DType::f32, below(1, repeating(shape, 1))).text);
  return {text, DType::f32, shape, a.bound * b.bound * length};
}

std::string Generator::mask(Shape shape, int depth) {
  const std::string rows = fmt::format("i * {} + {}", shape.rows, index_tile(shape.rows, true));
  const std::string columns =
      fmt::format("{} * {} + {}", counter().text, shape.columns, index_tile(shape.columns, false));
  const char* compare = dice_.pick({"<", "<=", ">", ">="});
  const int limit = dice_.between(0, 160);
  switch (dice_.between(0, depth > 0 ? 5 : 2)) {
    case 0: return fmt::format("{} {} {}", columns, compare, rows);
    case 1: return fmt::format("{} {} one * {}", columns, compare, limit);
    case 2: return fmt::format("{} {} one * {}", rows, compare, limit);
    case 3: return fmt::format("f32({}) {} 1", repeating(shape, depth).text, compare);
    default: {
      const std::string first = mask(shape, depth - 1);
      const char* join = dice_.pick({"and", "or", "and not"});
      return fmt::format("({} {} ({}))", first, join, mask(shape, depth - 1));
    }
  }
}

std::string Generator::condition() {
  if (dice_.one_in(2)) return fmt::format("{} != 0", steered(3).text);
  const std::string index = counter().text;
  return fmt::format("{} {} one", index, dice_.pick({"<", ">=", "!="}));
}

Generator::Counter Generator::steered(int count) {
  const Expression total = dice_.one_in(4) ? load({}, DType::i32) : reduction({}, 3);
  return {let({fmt::format("abs(i32({})) % {}", total.text, count), DType::i32, {}, count}).text,
          count};
}

}  // namespace kiln::test::tiled
