#include <algorithm>
#include <utility>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"
#include "codegen/cuda/schedule/variation.hpp"

namespace kiln::codegen::cuda {
namespace {

/// Leaves the role its own effects. What only the others' needed is dead code afterwards.
void keep_own_work(Grid& grid, Block& program, RoleNumber role) {
  rewrite(grid.kernel, program, [&](Op& op, Builder& builder) {
    if (op.code == Opcode::acquire || op.code == Opcode::copy)
      return grid.buffer_of(op.operands.back()).filler != role;
    if (op.code != Opcode::share)
      return role != consumers && info(op.code).nature == ir::Nature::effect;
    if (grid.buffers[op.attributes.buffer].filler != role) {
      op.code = Opcode::receive;
      op.operands.clear();
      return false;
    }
    builder.add(Opcode::send, op.operands).attributes = op.attributes;
    builder.add(Opcode::cast, op.operands).results = op.results;
    return true;
  });
}

}  // namespace

Grid specialize_warps(Grid grid) {
  if (!grid.schedule.balanced) {
    grid.schedule.balanced =
        grid.crosses_members() || is_under_varying_control(grid.program(), Opcode::dot);
  }
  int channel = -1;
  if (grid.is_balanced()) {
    channel = grid.add(Buffer{.name = "programs",
                              .dtype = DType::u64,
                              .fill = Buffer::Fill::words,
                              .sync = Buffer::Sync::ring,
                              .filler = loader,
                              .depth = 2});
  }
  const Op whole = std::move(grid.kernel.body.ops.back());
  grid.kernel.body.ops.pop_back();
  const bool stores_async =
      contains(whole, [](const Op& op) { return op.code == Opcode::store_async; });
  for (int number = static_cast<int>(grid.roles.size()) - 1; number >= 0; --number) {
    const auto role = static_cast<RoleNumber>(number);
    Block program = Cloner(grid.kernel).clone(whole.blocks[0]);
    keep_own_work(grid, program, role);
    if (grid.is_persistent())
      Builder(grid.kernel, program.ops, grid.location).add(Opcode::next_program).attributes.buffer =
          channel;
    Op& region = Builder(grid.kernel, grid.kernel.body.ops, grid.location).add(Opcode::role);
    region.attributes.number = number;
    Builder builder(grid.kernel, region.blocks.emplace_back().ops, grid.location);
    builder.add(Opcode::programs, whole.operands).blocks.push_back(std::move(program));
    // Shared memory must outlast its readers.
    if (role == consumers && stores_async) builder.add(Opcode::wait_stores);
  }
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
