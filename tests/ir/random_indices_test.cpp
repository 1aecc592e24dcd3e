// Seeded integer expressions and masks, worked out element by element at numbers that wrap round.
// What the index analysis claims of them must hold, and canonical form must keep their values.
#include <array>
#include <map>
#include <random>

#include "ir/evaluate.hpp"
#include "ir/passes/index_analysis.hpp"
#include "ir/passes/pipeline.hpp"
#include "tests/ir/fixture.hpp"

namespace kiln::test::random_indices_test {
namespace {

using ir::Kernel, ir::Opcode, ir::Value, ir::WideInt;

constexpr int rows = 4, columns = 8, seeds = 1500;

class Writer {
 public:
  explicit Writer(unsigned seed) : random_(seed) {}

  template <typename Item = std::string>
  Item pick(std::initializer_list<Item> items) {
    return items.begin()[random_() % items.size()];
  }

  std::string integer(const std::string& type, int depth) {
    if (depth == 0) {
      return fmt::format("{}({})", type,
                         pick({"r", "r", "c", "c", "p", "n", "w", "p * 8", "n * 8"}));
    }
    const std::string a = integer(type, depth - 1);
    const std::string b = integer(type, static_cast<int>(random_() % depth));
    const std::string size = pick({"1", "2", "3", "4", "7", "8", "12", "16", "1073741824"});
    switch (random_() % 8) {
      case 0:
      case 1:
        return fmt::format("({} {} {})", a, pick({"+", "+", "-", "*", "|", "%", "/", "&"}), b);
      case 2:
      case 3: return fmt::format("({} {} {})", a, pick({"+", "-", "*", "/", "%", "&", "^"}), size);
      case 4: return fmt::format("({} {} {})", a, pick({"<<", ">>"}), pick({"1", "2", "3", "30"}));
      case 5: return fmt::format("{}({})", type, integer(any_type(), depth - 1));
      case 6: return fmt::format("select({}, {}, {})", mask(depth - 1), a, b);
      default:
        return random_() % 2 == 0 ? fmt::format("{}({}, {})", pick({"min", "max"}), a, b)
                                  : fmt::format("{}({})", pick({"-", "abs"}), a);
    }
  }

  std::string mask(int depth) {
    if (depth > 1 && random_() % 3 == 0) {
      const std::string first = pick({"", "not "}) + mask(depth - 1);
      const std::string joint = pick({"and", "or"});
      return fmt::format("({} {} {})", first, joint, mask(depth - 1));
    }
    const std::string type = any_type();
    const std::string left = integer(type, depth);
    const std::string order = pick({"<", "<=", ">", ">=", "<", "=="});
    return fmt::format("({} {} {})", left, order, integer(type, depth / 2));
  }

  std::string any_type() { return pick({"i32", "i32", "i32", "i64", "u32", "u64"}); }

 private:
  std::mt19937 random_;
};

/// The values of a grid with no loop and no load, in one program of one call.
class Values {
 public:
  Values(const Kernel& kernel, std::map<std::string, WideInt> numbers)
      : kernel_(kernel), definitions_(kernel), numbers_(std::move(numbers)) {}

  [[nodiscard]] WideInt at(Value value, int row = 0, int column = 0) const {
    const ir::Definitions::Definition& made = definitions_[value];
    switch (made.code) {
      case Opcode::constant: return made.literal.to_integer();
      case Opcode::branch: return numbers_.at(kernel_.values[value].name);
      case Opcode::row_index: return row;
      case Opcode::column_index: return column;
      case Opcode::broadcast: return at(made.operands[0], row, column);
      default: break;
    }
    std::array<std::uint64_t, 3> bits{};
    for (std::size_t i = 0; i < made.operands.size(); ++i) {
      const Value operand = made.operands[i];
      bits[i] = ir::Scalar::from_integer(kernel_.dtype(operand), at(operand, row, column)).bits;
    }
    const DType dtype = kernel_.dtype(value);
    const ir::Evaluator apply = evaluator(made.code, kernel_.dtype(made.operands.back()), dtype);
    return ir::Scalar{dtype, apply(bits[0], bits[1], bits[2])}.to_integer();
  }

 private:
  const Kernel& kernel_;
  ir::Definitions definitions_;
  std::map<std::string, WideInt> numbers_;
};

/// `now` follows `before` along the axis, at `position`.
bool holds_along(const ir::AxisFacts& axis, int position, WideInt before, WideInt now,
                 WideInt modulus) {
  const bool starts_group = axis.length == 0 ? position == 0 : position % axis.length == 0;
  const auto is_multiple = [](WideInt x, WideInt of) { return of == 0 ? x == 0 : x % of == 0; };
  if (!starts_group) return is_multiple(now - before - axis.step, modulus);
  return is_multiple(now, axis.divisor) &&
         (!axis.counts_groups || position == 0 || is_multiple(now - before - 1, modulus));
}

bool holds(const ir::IndexFacts& facts, const Values& values, Value value, DType dtype) {
  const WideInt modulus = facts.may_wrap ? WideInt{1} << ir::bits_of(dtype) : 0;
  for (int i = 0; i < rows * columns; ++i) {
    const int row = i / columns, column = i % columns;
    const WideInt now = values.at(value, row, column);
    if (now < facts.range.low || now > facts.range.high ||
        !holds_along(facts.down, row, values.at(value, row - 1, column), now, modulus) ||
        !holds_along(facts.across, column, values.at(value, row, column - 1), now, modulus)) {
      return false;
    }
  }
  return true;
}

ir::Block& body_in(Kernel& kernel) { return kernel.body.ops.back().blocks[0]; }

TEST_CASE("random indices keep their values, and are all that the analysis says") {
  for (unsigned seed = 0; seed < seeds; ++seed) {
    Writer writer(seed);
    const std::string index = writer.integer(writer.any_type(), 1 + static_cast<int>(seed % 4));
    const std::string text = fmt::format(
        "kernel k(y: out f32[w], n: i32) {{ grid p in {} {{\n"
        "let r, c = row_index({}), column_index({}); y[{} where {}] = 1 }} }}",
        seed % 2 == 0 ? 4 : 1 << 29, rows, columns, index, writer.mask(static_cast<int>(seed % 3)));
    INFO(text);
    const Kernel parsed = parse(text);
    ir::Specialization call = plain_call(parsed);
    call.arguments[0].is_aligned = true;
    Kernel before = with_shapes(parsed, call);
    const std::vector<Value> written = body_in(before).ops.back().operands;

    // In a `print`, the mask is not trimmed by the bounds of a tensor.
    Kernel after = before;
    ir::Op& store = body_in(after).ops.back();
    store = {.code = Opcode::print, .operands = {written[0], written[1]}};
    after = tidy(canonicalize(tidy(after), call));
    after = tidy(canonicalize(tidy(simplify_indices(after, call)), call));
    verify(after);
    const std::vector<Value> kept = body_in(after).ops.back().operands;
    const ir::IndexAnalysis analysis(after, call);
    ir::Builder builder(after, body_in(after).ops, {});
    const std::array uniform{analysis.is_uniformly(kept[1], false, builder),
                             analysis.is_uniformly(kept[1], true, builder)};
    const std::optional<Value> inside =
        analysis.lies_within(kept[0], after.dimensions[0].value, builder);

    for (int trial = 0; trial < 4; ++trial) {
      const std::map<std::string, WideInt> numbers{
          {"p", seed % 2 == 0 ? trial : writer.pick({0, 1, (1 << 28) - 1, 1 << 28})},
          {"n", writer.pick({0, 1, -1, -5, 6, 24, INT32_MAX - 3, INT32_MIN + 2, 1 << 28})},
          {"w", writer.pick({4, 12, 64, INT32_MAX - 3})}};
      const Values old(before, numbers);
      const Values fresh(after, numbers);
      bool is_right = true;
      for (const Value value : kept)
        is_right &= holds(analysis[value], fresh, value, after.dtype(value));
      REQUIRE(is_right);
      for (int i = 0; i < rows * columns; ++i) {
        const WideInt at = old.at(written[0], i / columns, i % columns);
        const WideInt is_live = old.at(written[1], i / columns, i % columns);
        const std::optional<Value> opposite = uniform[is_live == 0 ? 1 : 0];
        is_right &= at == fresh.at(kept[0], i / columns, i % columns) &&
                    is_live == fresh.at(kept[1], i / columns, i % columns) &&
                    (!opposite || fresh.at(*opposite) == 0) &&
                    (!inside || fresh.at(*inside) == 0 || (0 <= at && at < numbers.at("w")));
      }
      REQUIRE(is_right);
    }
  }
}

}  // namespace
}  // namespace kiln::test::random_indices_test
