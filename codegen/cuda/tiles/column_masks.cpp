#include "codegen/cuda/tiles/column_masks.hpp"

#include <fmt/args.h>
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <vector>

namespace kiln::codegen::cuda::tiles {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

class ColumnMask {
 public:
  explicit ColumnMask(const GridPlan& plan) : plan_(plan) {}

  /// A format string for the bits, in which the values of `inputs()` are numbered arguments.
  std::optional<std::string> bits_of(Value mask, int depth = 0) {
    if (is_alike_along_rows(mask)) return fmt::format("({} ? ~0u : 0u)", input(mask));
    const Op* op = formula_of(mask, depth);
    if (op == nullptr) return std::nullopt;
    const Value a = op->operands.front();
    const Value b = op->operands.back();
    switch (op->code) {
      case Opcode::logical_and: return joined(a, '&', b, depth);
      case Opcode::logical_or: return joined(a, '|', b, depth);
      case Opcode::less: return compared(a, b, false);
      case Opcode::less_equal: return compared(a, b, true);
      case Opcode::greater: return compared(b, a, false);
      case Opcode::greater_equal: return compared(b, a, true);
      default: return std::nullopt;
    }
  }

  [[nodiscard]] const std::vector<Value>& inputs() const { return inputs_; }

 private:
  static constexpr int deepest = 6;

  [[nodiscard]] bool is_alike_along_rows(Value value) const {
    return plan_.kernel.shape(value).columns == 1;
  }

  [[nodiscard]] const Op* formula_of(Value value, int depth) const {
    const bool is_formula = plan_.residences[value] == Residence::formula;
    return is_formula && depth <= deepest ? plan_.residences.definition(value) : nullptr;
  }

  std::string input(Value value) {
    inputs_.push_back(value);
    return fmt::format("{{{}}}", inputs_.size() - 1);
  }

  std::optional<std::string> joined(Value a, char how, Value b, int depth) {
    const std::optional<std::string> left = bits_of(a, depth + 1);
    const std::optional<std::string> right = bits_of(b, depth + 1);
    if (!left || !right) return std::nullopt;
    return fmt::format("({} {} {})", *left, how, *right);
  }

  /// The first column of `column_index(C)` or of `j * C + column_index(C)`. With C a power of two,
  /// no column of that sum wraps around.
  std::optional<std::string> start_of(Value index) {
    const Op* sum = formula_of(index, 0);
    if (sum == nullptr) return std::nullopt;
    if (sum->code == Opcode::column_index) return "0";
    if (sum->code != Opcode::add) return std::nullopt;
    const std::size_t side = is_alike_along_rows(sum->operands[0]) ? 0 : 1;
    const Op* start = plan_.residences.definition(sum->operands[side]);
    const Op* columns = formula_of(sum->operands[1 - side], 0);
    const auto count = static_cast<unsigned>(plan_.kernel.shape(index).columns);
    const auto is_count = [&](Value factor) { return plan_.residences.is_constant(factor, count); };
    if (columns == nullptr || columns->code != Opcode::column_index || start == nullptr ||
        start->code != Opcode::multiply || !is_alike_along_rows(start->result()) ||
        !std::has_single_bit(count) || std::ranges::none_of(start->operands, is_count)) {
      return std::nullopt;
    }
    return input(start->result());
  }

  /// a < b, or a <= b.
  std::optional<std::string> compared(Value a, Value b, bool or_equal) {
    const bool is_turned = is_alike_along_rows(a);
    const Value index = is_turned ? b : a;
    const Value limit = is_turned ? a : b;
    const std::optional<std::string> start = start_of(index);
    if (!start || !is_alike_along_rows(limit)) return std::nullopt;
    return fmt::format("{}columns_below<{}>({}, {}, thread)", is_turned ? "~" : "",
                       or_equal != is_turned, *start, input(limit));
  }

  const GridPlan& plan_;
  std::vector<Value> inputs_;
};

}  // namespace

std::optional<std::string> test_column_mask(const GridPlan& plan, Fragments& fragments, Value mask,
                                            Place& place) {
  const int slots = plan.layout.column_slots(plan.kernel.shape(mask));
  // With more than a band of rows, the words would take registers from the tiles.
  const bool is_one_band = plan.layout.row_slots(plan.kernel.shape(mask)) <= 2;
  if (!plan.layout.is_accumulator || !is_one_band || place.column_slot.empty() || slots < 8 ||
      slots > 32) {
    return std::nullopt;
  }
  ColumnMask columns(plan);
  const std::optional<std::string> bits = columns.bits_of(mask);
  if (!bits) return std::nullopt;
  fmt::dynamic_format_arg_store<fmt::format_context> inputs;
  for (const Value input : columns.inputs()) inputs.push_back(fragments.at(input, place));
  return fmt::format("has_bit({}, {})", fmt::vformat(*bits, inputs), place.column_slot);
}

}  // namespace kiln::codegen::cuda::tiles
