#include <algorithm>
#include <utility>

#include "codegen/cuda/schedule/addressing.hpp"
#include "codegen/cuda/schedule/passes.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {
namespace {

/// Whether each warp's part is whole boxes of 16 rows and 128 bytes.
bool suits_tma(const Grid& grid, const Addressing& addressing,
               const std::vector<const Op*>& definitions, const Op& write) {
  const Layout& layout = grid.layouts[write.attributes.layout];
  if (write.pattern.row_axis < 0 || write.pattern.equal_rows > 1 ||
      write.pattern.box_rows % 16 != 0 || !layout.is_mma() || layout.is_transposed ||
      layout.threads != 32 * grid.warps()) {
    return false;
  }
  const ir::TileAccess access(write);
  const Shape shape = grid.extent_of(write);
  const DType dtype = grid.kernel.dtype(access.value());
  const auto is_addressable = [&](Value value) { return addressing.is_addressable(value); };
  return (dtype == DType::f32 || ir::is_half(dtype)) && access.corner().size() <= 5 &&
         is_constant(definitions, access.where(), 1) && layout.padded(shape) == shape &&
         layout.warp_columns(shape) * size_of(dtype) % 128 == 0 &&
         grid.kernel.shape(access.offset()) == shape &&
         grid.kernel.shape(access.value()) == shape &&
         std::all_of(write.operands.begin(), write.operands.end() - 1, is_addressable);
}

}  // namespace

Grid store_by_tma(Grid grid) {
  if (!grid.has_producer()) return grid;
  ir::Kernel& kernel = grid.kernel;
  Addressing addressing(grid);
  const std::vector<const Op*> definitions = definitions_in(kernel, kernel.body);
  // Nothing orders what TMA stores with the grid's other accesses to the tensor.
  std::vector<int> accesses(kernel.parameters.size());
  std::size_t bytes = 0;
  walk(grid.program(), [&](const Op& op) {
    if (op.parameter >= 0) ++accesses[op.parameter];
    if (op.code == Opcode::write && !op.is_atomic)
      bytes += grid.slots(op.operands.back()) * size_of(kernel.dtype(op.operands.back()));
  });
  // The fence costs a thread more than a few stores of its own.
  constexpr std::size_t least_bytes = 128;
  const bool stores_by_tma = grid.budget.stores_by_tma && bytes >= least_bytes;
  std::vector<Op*> writes;
  walk(grid.program(), [&](Op& op) {
    if (op.code != Opcode::write) return;
    const bool is_wanted = op.is_atomic ? grid.budget.adds_by_tma && grid.only_adds_f32(op)
                                        : stores_by_tma && accesses[op.parameter] == 1;
    if (is_wanted && suits_tma(grid, addressing, definitions, op)) writes.push_back(&op);
  });
  const auto bytes_of = [&](const Op* op) {
    return grid.extent_of(*op).size() *
           static_cast<int>(size_of(kernel.dtype(op->operands.back())));
  };
  // Atomic adds gain most. Stores take what room is left, from the smallest up, and those of one
  // size all or none: ptxas has spilled a loop whose two results left by different ways.
  for (Op* op : writes) {
    int needed = 0;
    for (const Op* other : writes)
      needed += other->is_atomic || bytes_of(other) <= bytes_of(op) ? bytes_of(other) : 0;
    if (op->is_atomic || grid.lasting_bytes() + needed < grid.most_shared_bytes)
      op->code = Opcode::store_async;
  }
  // Only in a loop can a store come again to the same elements, which it must reach later.
  walk(grid.program(), [&](Op& loop) {
    if (loop.code != Opcode::loop) return;
    walk(loop.blocks[0], [&](Op& op) {
      if (op.code == Opcode::store_async) op.attributes.flag = !op.is_atomic;
    });
  });
  rewrite(kernel, grid.program(), [&](Op& op, Builder& builder) {
    if (op.code != Opcode::store_async) return false;
    Value value = op.operands.back();
    op.operands.pop_back();
    Replacements made;
    for (Value& operand : op.operands) operand = addressing.rematerialize(operand, builder, made);
    const int layout = op.attributes.layout;
    const int buffer = grid.add(Buffer{.name = kernel.parameters[op.parameter].name,
                                       .shape = kernel.shape(value),
                                       .dtype = kernel.dtype(value),
                                       .sync = Buffer::Sync::warp,
                                       .is_read_asynchronously = true});
    const Storage storage = ir::is_half(kernel.dtype(value)) ? Storage::packed : Storage::registers;
    if (grid.storage(value) != storage)
      value = add_tile(grid, builder, {Opcode::convert, {value}}, value, storage, layout).result();
    const Value slot = acquire_slot(grid, builder, buffer);
    builder.last() = {.code = Opcode::wait_stores,
                      .location = op.location,
                      .attributes = {.flag = op.attributes.flag}};
    builder.add(Opcode::store_shared, {value, slot}).attributes.layout = layout;
    builder.add(Opcode::fence);
    op.operands.push_back(slot);
    return false;
  });
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
