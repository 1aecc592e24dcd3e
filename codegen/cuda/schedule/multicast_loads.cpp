#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"
#include "codegen/cuda/schedule/variation.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {
namespace {

std::string_view why_no_cluster(const Grid& grid) {
  if (grid.member_inputs) return "its programs belong to the members of a list";
  if (!grid.is_persistent() || grid.is_balanced()) return "its blocks do not take programs in turn";
  if (is_under_varying_control(grid.program(loader), Opcode::copy))
    return "its programs differ in their loops";
  std::set<int> read;
  std::set<int> written;
  bool has_other_effects = false;
  walk(grid.program(), [&](const Op& op) {
    if (op.code == Opcode::read || (op.is_atomic && !op.results.empty())) read.insert(op.parameter);
    if (op.code == Opcode::write || op.code == Opcode::store_async) written.insert(op.parameter);
    has_other_effects |= op.code == Opcode::require;
  });
  const auto is_read = [&](int parameter) { return read.contains(parameter); };
  if (has_other_effects || std::ranges::any_of(written, is_read))
    return "it has a 'require', or reads what it writes";
  return {};
}

/// Makes the loader work out its partner's corners too.
class CopyPairer {
 public:
  explicit CopyPairer(Grid& grid)
      : grid_(grid), varying_(varying_by_program(grid.program(loader))), partner_(grid.kernel) {}

  /// `other` stands for the partner's program. Returns whether any copy can be shared.
  bool run(Value other) {
    Block& program = grid_.program(loader);
    partner_.map(program.arguments[0], other);
    visit(program, false);
    return std::ranges::any_of(grid_.buffers, &Buffer::is_shared_by_cluster);
  }

 private:
  [[nodiscard]] bool is_known_of_partner(Value value) const {
    return !grid_.kernel.shape(value).is_tile() &&
           (!varying_.contains(value) || partner_[value] != value);
  }

  void visit(Block& block, bool is_in_loop) {
    const auto is_known = [&](Value value) { return is_known_of_partner(value); };
    for (Op& op : std::exchange(block.ops, {})) {
      for (Block& inner : op.blocks) visit(inner, is_in_loop || op.code == Opcode::loop);
      if (op.code == Opcode::copy && is_in_loop && has_halves(op) &&
          std::ranges::all_of(ir::TileAccess(op).corner(), is_known)) {
        pair(std::move(op), block);
        continue;
      }
      const bool is_formula = is_pointwise(op.code) || op.code == Opcode::read;
      if (is_formula && varying_.contains(op.result()) &&
          std::ranges::all_of(op.operands, is_known))
        block.ops.push_back(partner_.clone(op));
      block.ops.push_back(std::move(op));
    }
  }

  /// Each must start a pattern of the swizzle.
  [[nodiscard]] bool has_halves(const Op& copy) const {
    const Buffer& buffer = grid_.buffer_of(copy.operands.back());
    return buffer.fill == Buffer::Fill::tma && copy.pattern.box_rows == buffer.shape.rows &&
           buffer.shape.rows % 16 == 0;
  }

  void pair(Op copy, Block& block) {
    Builder builder(grid_.kernel, block.ops, copy.location);
    grid_.buffer_of(copy.operands.back()).is_shared_by_cluster = true;
    Value is_same = builder.boolean(true);
    for (const Value index : ir::TileAccess(copy).corner()) {
      if (partner_[index] == index) continue;
      is_same = builder.apply(Opcode::logical_and,
                              {is_same, builder.apply(Opcode::equal, {index, partner_[index]})});
    }
    Block together{.ops = {copy}};
    together.ops[0].attributes.flag = true;
    add_branch(builder, is_same, std::move(together), {.ops = {std::move(copy)}});
  }

  Grid& grid_;
  std::unordered_set<Value> varying_;
  Cloner partner_;
};

/// The last of an odd number of programs gets a partner that repeats it, and stores nothing.
void pair_programs(Grid& grid, Op& region, Value other) {
  std::vector<Op>& ops = region.blocks[0].ops;
  std::vector<Op> before;
  Builder outside(grid.kernel, before, grid.location);
  Op& programs = ops.front();
  Block& program = programs.blocks[0];
  const Value one = outside.integer(1, DType::u32);
  const Value count = outside.cast(programs.operands[0], DType::u32);
  const Value last = outside.apply(Opcode::subtract, {count, one});
  programs.operands[0] =
      outside.apply(Opcode::add, {count, outside.apply(Opcode::bit_and, {count, one})});

  std::vector<Op> first;
  Builder inside(grid.kernel, first, grid.location);
  const Value own = std::exchange(program.arguments[0], grid.kernel.new_value(DType::u32, "turn"));
  const Value turn = program.arguments[0];
  inside.add(Opcode::min, {turn, last}).results = {own};
  if (region.attributes.number == loader)
    inside.add(Opcode::min, {inside.apply(Opcode::bit_xor, {turn, one}), last}).results = {other};
  const Value is_real = inside.apply(Opcode::less, {turn, count});
  rewrite(grid.kernel, program, [&](Op& op, Builder& builder) {
    if (op.code != Opcode::write && op.code != Opcode::store_async) return false;
    // The mask, and for a tile whether it is whole.
    for (std::size_t i = 2; i < std::min<std::size_t>(4, op.operands.size() - 1); ++i) {
      const Value mask = op.operands[i];
      op.operands[i] = add_tile(grid, builder, {Opcode::logical_and, {mask, is_real}}, mask,
                                grid.storage(mask), grid.kernel.values[mask].home)
                           .result();
    }
    return false;
  });
  program.ops.insert(program.ops.begin(), first.begin(), first.end());
  ops.insert(ops.begin(), before.begin(), before.end());
}

/// A block's barriers must outlast its partner's last releases.
void drain_rings(Grid& grid, Op& region) {
  Builder builder(grid.kernel, region.blocks[0].ops, grid.location);
  for (int number = 0; number < std::ssize(grid.buffers); ++number) {
    const Buffer& buffer = grid.buffers[number];
    for (int slot = 0; buffer.is_shared_by_cluster && slot < buffer.depth; ++slot)
      acquire_slot(grid, builder, number);
  }
}

}  // namespace

Grid multicast_loads(Grid grid) {
  if (!grid.schedule.multicast || !grid.has_producer() || !grid.features.has_clusters) return grid;
  std::string_view obstacle = why_no_cluster(grid);
  const Value other = grid.kernel.new_value(DType::u32, "partner");
  if (obstacle.empty() && !CopyPairer(grid).run(other))
    obstacle = "no loop loads a box whose position follows from the program and the loop's index";
  if (obstacle.empty()) {
    grid.cluster = 2;
    for (Op& region : grid.kernel.body.ops) {
      if (region.code != Opcode::role) continue;
      pair_programs(grid, region, other);
      if (region.attributes.number == loader) drain_rings(grid, region);
    }
  } else {
    grid.remark(grid.location, "this grid multicasts nothing: " + std::string(obstacle));
  }
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
