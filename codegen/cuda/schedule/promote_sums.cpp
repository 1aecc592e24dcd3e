#include <algorithm>
#include <span>
#include <utility>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

bool has_short_sums(const Grid& grid, const Op& op) {
  return grid.is_async_dot(op) && grid.dot_of(op).instruction->most_terms > 0;
}

/// Puts the dot in the place of a later `fma` that is its only use. Says whether there was one.
bool take_in_scale(const Grid& grid, const Op& dot, std::span<Op> later) {
  const auto user =
      std::ranges::find_if(later, [&](const Op& op) { return uses(op, dot.result()); });
  if (user == later.end() || user->code != Opcode::fma || user->operands[2] == dot.result() ||
      grid.kernel.shape(user->result()) != grid.kernel.shape(dot.result())) {
    return false;
  }
  const Value scale = user->operands[user->operands[0] == dot.result() ? 1 : 0];
  Op scaled = dot;
  scaled.operands = {dot.operands[0], dot.operands[1], user->operands[2], scale};
  scaled.results = user->results;
  *user = std::move(scaled);
  return true;
}

/// Whether a second copy of the last dot's result fits the registers beside all the dots' results.
bool has_room(const Grid& grid, std::span<Op* const> dots) {
  constexpr int of_producers = 24;
  const int registers = grid.even_registers() * (grid.groups() + 1) - of_producers;
  int elements = grid.dot_of(*dots.back()).shape.size();
  for (const Op* dot : dots) elements += grid.dot_of(*dot).shape.size();
  return elements / 128 <= registers * 4 / 5;
}

/// Turns a loop's last `dot(p, v, sum * factor)` into `fma(sum, factor, dot(p, v))`. The product
/// then has registers of its own, and can stay pending while the next iteration begins.
void separate_product(Grid& grid, Block& body) {
  std::vector<Op*> dots;
  for (Op& op : body.ops) {
    if (is_dot(op)) dots.push_back(&op);
  }
  if (dots.size() < 2 || !has_short_sums(grid, *dots.back()) || !has_room(grid, dots)) return;
  Op& last = *dots.back();
  const std::vector<const Op*> definitions = definitions_in(grid.kernel, grid.kernel.body);
  const Op* scaled = definitions[last.operands[2]];
  const Value zero = dots.front()->operands[2];
  if (scaled == nullptr || scaled->code != Opcode::multiply || !is_constant(definitions, zero, 0) ||
      std::ranges::count(body.arguments, scaled->operands[0]) == 0 ||
      grid.kernel.shape(scaled->result()) != grid.kernel.shape(last.result()) ||
      grid.dot_of(last).depth > grid.dot_of(last).instruction->most_terms) {
    return;
  }
  const Value product = grid.kernel.new_value_like(last.result());
  Op addition{.code = Opcode::fma,
              .operands = {scaled->operands[0], scaled->operands[1], product},
              .results = std::exchange(last.results, {product}),
              .location = last.location};
  last.operands[2] = zero;
  body.ops.insert(body.ops.begin() + (&last - body.ops.data()) + 1, std::move(addition));
}

}  // namespace

Grid promote_sums(Grid grid) {
  if (!contains(grid.kernel.body.ops.back(),
                [&](const Op& op) { return has_short_sums(grid, op); })) {
    return grid;
  }
  if (grid.schedule.overlap)
    for_each_block(grid.program(), [&](Block& block) { separate_product(grid, block); });
  const std::vector<const Op*> definitions = definitions_in(grid.kernel, grid.kernel.body);
  const std::vector<int> use_counts = count_uses(grid.kernel, grid.kernel.body);
  for_each_block(grid.program(), [&](Block& block) {
    for (std::size_t i = 0; i < block.ops.size(); ++i) {
      const Op& op = block.ops[i];
      if (!has_short_sums(grid, op) || op.operands.size() > 3) continue;
      const bool is_scaled = is_constant(definitions, op.operands[2], 0) &&
                             use_counts[op.result()] == 1 &&
                             take_in_scale(grid, op, std::span(block.ops).subspan(i + 1));
      Dot& dot = grid.dots[op.attributes.number];
      dot.is_promoted = is_scaled || !is_constant(definitions, op.operands[2], 0) ||
                        dot.depth > dot.instruction->most_terms;
    }
  });
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
