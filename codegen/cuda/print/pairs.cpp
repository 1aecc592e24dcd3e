// Two adjacent 16-bit elements in one register.
#include <algorithm>
#include <bit>

#include "codegen/cuda/expression.hpp"
#include "codegen/cuda/print/printer.hpp"
#include "ir/evaluate.hpp"

namespace kiln::codegen::cuda {
namespace {

constexpr std::int64_t any_halfword = 0xffff;

std::string in_both_halves(std::int64_t bits) { return fmt::format("{:#x}u", bits * 0x10001); }

}  // namespace

std::optional<std::int64_t> Printer::constant_operand(Value tile, Opcode code) const {
  const Op* op = definitions_[tile];
  if (!is_inline(tile) || op == nullptr || op->code != code) return std::nullopt;
  const Op* second = definitions_[op->operands[1]];
  if (second == nullptr || second->code != Opcode::constant) return std::nullopt;
  const std::int64_t number = second->literal.to_integer();
  return 0 <= number && number <= any_halfword ? std::optional(number) : std::nullopt;
}

Printer::Halfword Printer::halfword_of(Value tile) const {
  const Op* op = definitions_[tile];
  if (const auto mask = constant_operand(tile, Opcode::bit_and))
    return {.highest = mask, .source = op->operands[0]};
  const DType dtype = kernel_.dtype(tile);
  const auto shift = constant_operand(tile, Opcode::shift_right);
  const bool widens = is_inline(tile) && op != nullptr && op->code == Opcode::cast &&
                      ir::is_integer(kernel_.dtype(op->operands[0])) &&
                      size_of(kernel_.dtype(op->operands[0])) < size_of(dtype);
  if (widens || (shift && *shift < std::min(ir::bits_of(dtype), 16))) {
    if (const auto highest = halfword_of(op->operands[0]).highest)
      return {*highest >> shift.value_or(0), op->operands[0], shift.value_or(0)};
  }
  if (dtype != DType::u8 && dtype != DType::u16) return {};
  return {.highest = dtype == DType::u8 ? 0xff : any_halfword};
}

std::string Printer::halfwords_at(Value tile, Element& left, Element& right) {
  const auto [highest, source, shift] = halfword_of(tile);
  if (source == no_value || !highest) {
    const std::string low = at(tile, left);
    return fmt::format("{}({}, {})", kernel_.dtype(tile) == DType::u8 ? "pair_of_bytes" : "pair",
                       low, at(tile, right));
  }
  const auto all_ones = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(*highest + 1)) - 1;
  return fmt::format("({} >> {} & {})", halfwords_at(source, left, right), shift,
                     in_both_halves(constant_operand(tile, Opcode::bit_and).value_or(all_ones)));
}

/// A small whole number is the significand of a float whose last place is worth 1. Taking that
/// float away is exact, and is done for both halves at once, as are the masks and shifts before it.
std::optional<std::string> Printer::pair_of_integers(Value wide, DType half, Element& left,
                                                     Element& right) {
  const Op* cast = definitions_[wide];
  if (!kernel_.shape(wide).is_tile() || !is_inline(wide) || cast->code != Opcode::cast ||
      !ir::is_integer(kernel_.dtype(cast->operands[0]))) {
    return std::nullopt;
  }
  Value number = cast->operands[0];
  const auto offset = ir::lowest(kernel_.dtype(number)) < -any_halfword
                          ? constant_operand(number, Opcode::subtract)
                          : std::nullopt;
  if (offset) number = definitions_[number]->operands[0];
  const std::int64_t limit = half == DType::bf16 ? 128 : 1024;
  if (halfword_of(number).highest.value_or(limit) >= limit || offset.value_or(0) > limit)
    return std::nullopt;
  const std::int64_t unit = half == DType::bf16 ? 0x4300 : 0x6400;
  return fmt::format("subtract_pair_{}({} | in_register({}), {})", name_of(half),
                     halfwords_at(number, left, right), in_both_halves(unit),
                     in_both_halves(unit + offset.value_or(0)));
}

std::string Printer::pair_at(Value value, int layout, Shape shape, const std::string& column_slot) {
  const Op* cast = definitions_[value];
  const bool rounds = kernel_.shape(value).is_tile() && is_inline(value) &&
                      cast->code == Opcode::cast && !widens_quarter(kernel_, *cast);
  const Value source = rounds ? cast->operands[0] : value;
  Element left = element_at(layout, shape, column_slot);
  Element right = element_at(layout, shape, column_slot + " + 1");
  if (rounds) {
    if (auto both = pair_of_integers(source, kernel_.dtype(value), left, right)) return *both;
  }
  const std::string low = at(source, left);
  const std::string high = at(source, right);
  return fmt::format(
      "{}({}, {})", rounds ? fmt::format("nearest_pair_{}", code_.type(value)) : "pair", low, high);
}

}  // namespace kiln::codegen::cuda
