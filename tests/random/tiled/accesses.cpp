#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "tests/random/tiled/generator.hpp"

namespace kiln::test::tiled {

std::string Generator::declare(Array array, const std::string& mode) {
  constexpr std::array layouts{"", " (interleaved)", " (sliced)", " (misaligned)", " (transposed)"};
  const std::string name = fresh(mode.empty() ? "x" : "y");
  std::vector<std::string> axes;
  for (std::size_t axis = 0; axis < array.shape.size(); ++axis)
    axes.push_back(fmt::format("{}_{}", name, axis));
  parameters_.push_back(fmt::format("{}: {}{}{}[{}]", name, mode, mode.empty() ? "" : " ",
                                    name_of(array.dtype), fmt::join(axes, ", ")));
  arguments_.push_back(fmt::format("{}={}[{}]{}", name, name_of(array.dtype),
                                   fmt::join(array.shape, ","),
                                   layouts.at(static_cast<std::size_t>(array.layout))));
  (mode.empty() ? call_.inputs : call_.outputs)[name] = std::move(array);
  return name;
}

/// Tiles often hang over its edges.
Array Generator::array_for(DType dtype, const std::vector<Subscript>& subscripts, int least,
                           int most) {
  Sizes shape;
  for (const Subscript& each : subscripts) {
    const bool is_short = !each.is_scalar && each.reach >= 16 && dice_.one_in(3);
    shape.push_back(each.reach - (is_short ? dice_.between(1, std::min(each.reach - 8, 40)) : 0));
  }
  const auto vector = static_cast<int>(16 / size_of(dtype));
  if (!is_odd()) shape.back() = (shape.back() + vector - 1) / vector * vector;
  Array array = Array::integers(dtype, shape, least, most, static_cast<unsigned>(dice_.bits()));
  if (dice_.one_in(8)) array.layout = dice_.pick({Layout::sliced, Layout::interleaved});
  if (is_odd()) array.layout = dice_.pick({Layout::misaligned, Layout::transposed});
  return array;
}

Generator::Counter Generator::counter() {
  if (!scope_.loops.empty() && !dice_.one_in(3)) return dice_.pick(scope_.loops);
  return dice_.pick(axes_);
}

std::string Generator::index_tile(int size, bool is_row) {
  return size == 1 ? "i32(0)" : fmt::format("{}_index({})", is_row ? "row" : "column", size);
}

std::string Generator::joined(const std::vector<Subscript>& subscripts) {
  std::string text;
  for (const Subscript& each : subscripts) text += (text.empty() ? "" : ", ") + each.text;
  return text;
}

Generator::Subscript Generator::subscript(int size, bool is_row) {
  const Counter step = counter();
  if (size == 1) return {step.text, step.count};
  for (const auto& [shape, cursor] : scope_.cursors) {
    if ((is_row ? shape.rows : shape.columns) == size && !dice_.one_in(4)) return cursor;
  }
  const std::string tile = index_tile(size, is_row);
  const std::string plain = fmt::format("{} * {} + {}", step.text, size, tile);
  const int reach = step.count * size;
  const auto table = [&](const std::string& index, int least, int most) {
    const DType dtype = dice_.pick({DType::i32, DType::i32, DType::i64});
    const std::string name = declare(array_for(dtype, {{index, reach}}, least, most), "");
    return fmt::format("i32({}[{}])", name, index);
  };
  switch (is_odd() ? dice_.between(1, 10) : 0) {
    case 0: return {plain, reach};
    case 1: return {fmt::format("{} + {}", plain, dice_.pick({-16, -8, -3, 1, 8, 16})), reach};
    case 2: return {fmt::format("{} + one * 8", plain), reach};
    case 3: return {fmt::format("({}) * 2", plain), 2 * reach};
    case 4: return {fmt::format("{} - ({})", reach - 1, plain), reach};
    case 5: return {fmt::format("({}) / {}", plain, dice_.pick({2, 8, 16})), reach / 2 + 1};
    case 6: return {fmt::format("i64({}) * {} + i64({})", step.text, size, tile), reach};
    case 7: return {table(plain, -2, reach + 1), reach};
    case 8: {
      const int page = dice_.pick({4, 8, 16, 32});
      const std::string first = table(fmt::format("({}) / {}", plain, page), 0, 3);
      return {fmt::format("{} * {} + ({}) % {}", first, page, plain, page), 4 * page};
    }
    case 9: return {fmt::format("({}) % {}", plain, dice_.pick({16, 24, 64})), 64};
    default:
      if (parameters_.size() > 12) return {plain, reach};
      return {fmt::format("{} * {} + {}", steered(2).text, size, tile), 2 * size};
  }
}

std::string Generator::where(Shape shape) {
  return shape.is_tile() && is_odd() ? " where " + mask(shape, 1) : "";
}

Generator::Expression Generator::load(Shape shape, DType dtype) {
  std::vector<Subscript> part;
  if (!shape.is_tile() || dice_.one_in(4)) part.push_back(subscript(1, true));
  if (shape.rows > 1) part.push_back(subscript(shape.rows, true));
  if (shape.columns > 1) part.push_back(subscript(shape.columns, false));
  if (shape.is_tile() && part.size() > 1 && is_odd()) std::swap(part.back(), part.end()[-2]);
  const std::string tensor = declare(array_for(dtype, part, -3, 3), "");
  return {fmt::format("{}[{}{}]", tensor, joined(part), where(shape)), dtype, shape, 3};
}

std::vector<Generator::Subscript> Generator::layer() const {
  if (layers_ == 1) return {};
  return {{"z", layers_, true}};
}

std::vector<Generator::Subscript> Generator::own_part(Shape shape) {
  std::vector<Subscript> part = layer();
  for (const Counter& loop : scope_.loops) {
    // Otherwise each iteration writes over the last.
    if (!dice_.one_in(4)) part.push_back({loop.text, loop.count});
  }
  for (const bool is_row : {true, false}) {
    const Counter& axis = axes_[is_row ? 0 : 1];
    const int size = is_row ? shape.rows : shape.columns;
    std::string tile = index_tile(size, is_row);
    if (size > 1 && is_odd()) {
      tile = dice_.pick({fmt::format("({} - {})", size - 1, tile), tile + " - 8", tile + " + 3"});
    }
    part.push_back({fmt::format("{} * {} + {}", axis.text, size, tile), axis.count * size});
  }
  if (is_odd()) std::swap(part.back(), part.end()[-2]);
  return part;
}

void Generator::store(const Expression& value) {
  const DType dtype = or_quarter(dice_.pick({value.dtype, value.dtype, DType::f32, half_}));
  const std::vector<Subscript> part = own_part(value.shape);
  const std::string tensor = declare(array_for(dtype, part, 7, 7), "out");
  // Rounding an exact value gives one result everywhere, and infinity compares equal too.
  line(fmt::format("{}[{}{}] = {}({})", tensor, joined(part), where(value.shape), name_of(dtype),
                   value.text));
}

void Generator::add_atomically(const Expression& value) {
  const DType dtype = dice_.pick({DType::f32, DType::f32, DType::i32});
  std::vector<Subscript> part = layer();
  part.push_back(subscript(value.shape.rows, true));
  part.push_back(subscript(value.shape.columns, false));
  const std::string tensor = declare(array_for(dtype, part, -3, 3), "inout");
  line(fmt::format("atomic_{}({}[{}{}], {})", variants_.pick({"add", "add", "add", "min", "max"}),
                   tensor, joined(part), where(value.shape),
                   as(dtype, below(term_bound, value)).text));
}

}  // namespace kiln::test::tiled
