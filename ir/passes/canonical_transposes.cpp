#include <algorithm>
#include <span>
#include <utility>

#include "ir/passes/canonical_rules.hpp"

namespace kiln::ir {
namespace {

bool transposes_freely(const Rewriter& rewriter, Value value, int& budget) {
  const Definitions::Definition& made = rewriter.definitions()[value];
  const Shape shape = rewriter.shape(value);
  if (!shape.is_tile() || is_tile_index(made.code)) return true;
  // Inside an expression, it would move the transpose to the other operands.
  if (made.code == Opcode::transpose) return budget == most_parts;
  const bool loads_again = made.code == Opcode::load && !shape.is_matrix() &&
                           !rewriter.kernel().parameters[made.parameter].is_written;
  return --budget > 0 && (is_pointwise(made.code) || loads_again) &&
         std::ranges::all_of(made.operands, [&](Value operand) {
           return transposes_freely(rewriter, operand, budget);
         });
}

/// Whether its transpose can be had by making it anew with rows and columns exchanged.
bool transposes_freely(const Rewriter& rewriter, Value value) {
  int budget = most_parts;
  return transposes_freely(rewriter, value, budget);
}

Value made_transposed(Rewriter& rewriter, Value value) {
  if (!rewriter.shape(value).is_tile()) return value;
  const Definitions::Definition& made = rewriter.definitions()[value];
  Op op{.code = made.code,
        .operands = made.operands,
        .parameter = made.parameter,
        .is_masked = made.is_masked};
  if (op.code == Opcode::transpose) return op.operands[0];
  if (is_tile_index(op.code))
    op.code = op.code == Opcode::row_index ? Opcode::column_index : Opcode::row_index;
  if (op.code == Opcode::broadcast) std::swap(op.operands[1], op.operands[2]);
  for (Value& operand : op.operands) operand = made_transposed(rewriter, operand);
  return rewriter.make(std::move(op), rewriter.kernel().type(value),
                       rewriter.shape(value).transposed());
}

Value add_transpose(Rewriter& rewriter, Value value) {
  return rewriter.make({.code = Opcode::transpose, .operands = {value}},
                       rewriter.kernel().type(value), rewriter.shape(value).transposed());
}

}  // namespace

bool rewrite_transposes(Rewriter& rewriter, const Op& op) {
  if (op.code != Opcode::transpose) return false;
  const Value tile = op.operands[0];
  if (transposes_freely(rewriter, tile))
    return rewriter.replace(op.result(), made_transposed(rewriter, tile));
  const Definitions::Definition& made = rewriter.definitions()[tile];
  if (made.code != Opcode::dot || !rewriter.is_temporary(tile) ||
      !transposes_freely(rewriter, made.operands[2])) {
    return false;
  }
  Op dot{.code = Opcode::dot,
         .operands = {add_transpose(rewriter, made.operands[1]),
                      add_transpose(rewriter, made.operands[0]),
                      made_transposed(rewriter, made.operands[2])}};
  return rewriter.replace(op.result(), rewriter.make(std::move(dot), rewriter.kernel().type(tile),
                                                     rewriter.shape(op.result())));
}

bool load_along_rows(Rewriter& rewriter, const Op& load, const Specialization& specialization) {
  const Shape shape = rewriter.shape(load.result());
  if (!shape.is_matrix() || indices_of(load).empty()) return false;
  const Shape last = rewriter.shape(indices_of(load).back());
  const bool has_unit_stride =
      rewriter.kernel().parameters[load.parameter].kind == Parameter::Kind::scratch ||
      specialization.arguments[load.parameter].has_unit_stride;
  const auto is_free = [&](Value operand) { return transposes_freely(rewriter, operand); };
  if (!has_unit_stride || last.rows == 1 || last.columns > 1 ||
      !std::ranges::all_of(load.operands, is_free)) {
    return false;
  }
  Op as_it_lies = load;
  for (Value& operand : as_it_lies.operands) operand = made_transposed(rewriter, operand);
  const Value tile = rewriter.make(std::move(as_it_lies), rewriter.kernel().type(load.result()),
                                   shape.transposed());
  return rewriter.replace(load.result(), add_transpose(rewriter, tile));
}

}  // namespace kiln::ir
