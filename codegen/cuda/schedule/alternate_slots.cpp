#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {

Grid alternate_slots(Grid grid) {
  // A dot that runs into the next iteration keeps its slot past that iteration's barrier.
  if (!grid.has_producer() || grid.groups() < 2 || grid.schedule.overlap) return grid;
  constexpr int for_barriers = 1024;
  walk(grid.program(), [&](const Op& loop) {
    if (loop.code != Opcode::loop) return;
    for (const Op& op : loop.blocks[0].ops) {
      if (op.code != Opcode::store_shared) continue;
      Buffer& buffer = grid.buffer_of(op.operands.back());
      const int room = grid.most_shared_bytes - grid.lasting_bytes() - for_barriers;
      if (buffer.sync == Buffer::Sync::barrier && buffer.is_read_asynchronously &&
          buffer.slot_bytes() <= room) {
        buffer.depth = 2;
      }
    }
  });
  return grid;
}

}  // namespace kiln::codegen::cuda
