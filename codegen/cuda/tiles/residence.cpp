#include "codegen/cuda/tiles/residence.hpp"

#include <algorithm>
#include <numeric>
#include <span>

#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda::tiles {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

bool is_pointwise(Opcode code) { return is_arithmetic(code) || code == Opcode::broadcast; }

}  // namespace

Residences::Residences(const ir::Kernel& kernel, const ir::Block& stage)
    : kernel_(kernel),
      definitions_(definitions_in(kernel, stage)),
      residences_(kernel.values.size()),
      is_addressable_(kernel.values.size()),
      demands_(kernel.values.size()),
      demands_as_factor_(kernel.values.size()),
      fusing_into_(kernel.values.size()) {
  for (Value value = 0; value < kernel.values.size(); ++value)
    is_addressable_[value] = !kernel.shape(value).is_tile();
  find_formulas(stage);
  find_staged(stage);
  find_demands(stage);
}

bool Residences::is_constant(Value value, std::uint64_t bits) const {
  const Op* op = definitions_[value];
  if (op != nullptr && op->code == Opcode::broadcast) return is_constant(op->operands[0], bits);
  return op != nullptr && op->code == Opcode::constant && op->literal.bits == bits;
}

DotOperand Residences::operand_of(const Op& dot, std::size_t side) const {
  DotOperand result{dot.operands[side]};
  while (definitions_[result.tile] != nullptr &&
         definitions_[result.tile]->code == Opcode::transpose) {
    result = {definitions_[result.tile]->operands[0], !result.is_transposed};
  }
  return result;
}

bool Residences::consumes(const Op& op, Value tile) const {
  return contains(op, [&](const Op& dot) {
    return dot.code == Opcode::dot &&
           (operand_of(dot, 0).tile == tile || operand_of(dot, 1).tile == tile);
  });
}

int Residences::columns_alike(const Op& read) const { return columns_alike(inputs_of(read), 0); }

int Residences::columns_alike(std::span<const Value> values, int depth) const {
  constexpr int deepest = 10;
  const auto is = [&](Value value, Opcode code) {
    return definitions_[value] != nullptr && definitions_[value]->code == code;
  };
  int run = 0;
  for (const Value value : values) {
    if (kernel_.shape(value).columns == 1) continue;
    const Op* op = definitions_[value];
    if (op == nullptr || !is_arithmetic(op->code) || depth > deepest) return 1;
    const bool counts_runs = op->code == Opcode::divide &&
                             is(op->operands[0], Opcode::column_index) &&
                             is(op->operands[1], Opcode::constant);
    const ir::WideInt length = counts_runs ? definitions_[op->operands[1]]->literal.to_integer()
                                           : columns_alike(op->operands, depth + 1);
    run = std::gcd(run, length > 0 ? static_cast<int>(length) : 1);
  }
  return run;
}

void Residences::find_formulas(const ir::Block& block) {
  walk(block, [&](const Op& op) {
    if (!op.blocks.empty() || op.results.empty() || !kernel_.shape(op.result()).is_tile()) return;
    const bool is_index = op.code == Opcode::row_index || op.code == Opcode::column_index;
    if (!is_index && !is_pointwise(op.code) && op.code != Opcode::transpose &&
        op.code != Opcode::read)
      return;
    bool is_formula = op.code != Opcode::read;
    bool is_addressable = true;
    for (const Value input : inputs_of(op)) {
      is_formula &= !kernel_.shape(input).is_tile() || residences_[input] == Residence::formula;
      is_addressable &= is_addressable_[input];
    }
    if (is_formula) residences_[op.result()] = Residence::formula;
    is_addressable_[op.result()] = is_addressable;
  });
}

void Residences::find_staged(const ir::Block& stage) {
  std::vector<bool> is_needed_otherwise(kernel_.values.size());
  const auto note = [&](Value value) {
    for (is_needed_otherwise[value] = true;
         definitions_[value] != nullptr && definitions_[value]->code == Opcode::transpose;) {
      value = definitions_[value]->operands[0];
      is_needed_otherwise[value] = true;
    }
  };
  walk(stage, [&](const Op& op) {
    for (const ir::Block& block : op.blocks)
      std::for_each(block.yields.begin(), block.yields.end(), note);
    if (op.code == Opcode::transpose) return;
    std::for_each(op.operands.begin() + (op.code == Opcode::dot ? 2 : 0), op.operands.end(), note);
  });
  walk(stage, [&](const Op& op) {
    if (op.code != Opcode::read || !kernel_.shape(op.result()).is_tile()) return;
    if (is_addressable_[op.result()] && !is_needed_otherwise[op.result()])
      residences_[op.result()] = Residence::staged;
  });
}

void Residences::demand(Value value, const ir::Block* fusing_into) {
  if (!kernel_.shape(value).is_tile() || residences_[value] == Residence::staged) return;
  const bool agrees = demands_[value]++ == 0 || fusing_into_[value] == fusing_into;
  fusing_into_[value] = agrees ? fusing_into : nullptr;
  if (residences_[value] == Residence::none) residences_[value] = Residence::held;
}

void Residences::find_demands(const ir::Block& block) {
  for (const Value yielded : block.yields) demand(yielded, nullptr);
  for (auto op = block.ops.rbegin(); op != block.ops.rend(); ++op) {
    for (const ir::Block& inner : op->blocks) find_demands(inner);
    if (op->blocks.empty() && !op->results.empty() && kernel_.shape(op->result()).is_tile()) {
      const Value result = op->result();
      if (residences_[result] != Residence::held) continue;
      const bool is_packed =
          ir::is_half(kernel_.dtype(result)) && demands_[result] == demands_as_factor_[result];
      if (is_pointwise(op->code) && (demands_[result] == 1 || is_packed) &&
          fusing_into_[result] == &block) {
        residences_[result] = Residence::fused;
      }
    }
    for (std::size_t i = 0; i < inputs_of(*op).size(); ++i) {
      const bool is_factor = op->code == Opcode::dot && i < 2;
      const Value input = is_factor ? operand_of(*op, i).tile : op->operands[i];
      if (is_factor) ++demands_as_factor_[input];
      // A row or a column that repeats would be worked out again at each place.
      const ir::Shape whole =
          is_pointwise(op->code) ? kernel_.shape(op->result()) : kernel_.shape_of_all(op->operands);
      const bool repeats = op->code != Opcode::dot && kernel_.shape(input) != whole;
      demand(input, op->blocks.empty() && !repeats ? &block : nullptr);
    }
  }
}

}  // namespace kiln::codegen::cuda::tiles
