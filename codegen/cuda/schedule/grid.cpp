#include "codegen/cuda/schedule/grid.hpp"

#include <algorithm>
#include <utility>

namespace kiln::codegen::cuda {

using ir::Op;
using ir::Opcode;

std::size_t Shuffle::width() const {
  std::size_t most = 1;
  for (const std::vector<Source>& each : sources) most = std::max(most, each.size());
  return most;
}

const ir::Block& Grid::program(RoleNumber role) const {
  for (const Op& op : kernel.body.ops) {
    if (op.code != Opcode::role || op.attributes.number != role) continue;
    return std::ranges::find(op.blocks[0].ops, Opcode::programs, &Op::code)->blocks[0];
  }
  return kernel.body.ops.back().blocks[0];
}

ir::Block& Grid::program(RoleNumber role) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): this grid is not const.
  return const_cast<ir::Block&>(std::as_const(*this).program(role));
}

int Grid::occupancy() const {
  // This is asked before it is known whether there will be producers.
  const int most_threads = 32 * warps() / blocks + (features.has_tma ? 128 : 0);
  return std::min(schedule.occupancy, std::max(1024 / most_threads, 1));
}

int Grid::lasting_bytes() const {
  int bytes = 0;
  for (const Buffer& buffer : buffers) {
    if (has_producer() || buffer.depth > 1) bytes += buffer.bytes();
  }
  return bytes;
}

int Grid::readers_of(const Buffer& ring) const {
  if (ring.fill != Buffer::Fill::words) return warps() * (ring.is_shared_by_cluster ? cluster : 1);
  int all = 0;
  for (const Role& role : roles) all += role.warps;
  return all - roles[ring.filler].warps;
}

bool Grid::is_async_dot(const Op& op) const {
  return is_dot(op) && dot_of(op).instruction->is_async;
}

bool Grid::has_async_dots() const {
  return std::ranges::any_of(dots, [](const Dot& dot) { return dot.instruction->is_async; });
}

bool Grid::only_adds_f32(const Op& write) const {
  return write.combiner == Opcode::add && write.results.empty() &&
         kernel.parameters[write.parameter].type.dtype == DType::f32;
}

bool Grid::can_add_vectors(const Op& write) const {
  return features.has_vector_atomics && only_adds_f32(write);
}

bool Grid::can_realign(const Op& access) const {
  const DType dtype = kernel.parameters[access.parameter].type.dtype;
  return access.pattern.has_column_range && access.pattern.vector == 1 && !access.is_atomic &&
         dtype != DType::boolean && size_of(dtype) <= 4;
}

bool Grid::wants_realigning(const Op& access) const {
  // A shorter row is mostly ends, and a warp's loads of wider elements fill a line as they are.
  constexpr int least_columns = 512;
  return can_realign(access) && extent_of(access).columns >= least_columns &&
         size_of(kernel.parameters[access.parameter].type.dtype) < 4 &&
         !contains(kernel.body.ops.back(), is_dot);
}

int Grid::slots(ir::Value value) const {
  if (!is_in_registers(value)) return 0;
  const Layout& layout = layout_of(value);
  const int elements = layout.slots(layout.orient(kernel.shape(value)));
  if (storage(value) != ir::Storage::packed) return elements;
  return elements * ir::bits_of(kernel.dtype(value)) / 32;
}

ir::Shape Grid::extent_of(const Op& op) const {
  if (op.code == Opcode::write || op.code == Opcode::store_async)
    return kernel.shape_of_all(op.operands);
  const bool takes_in = is_reduction(op.code) || op.code == Opcode::vote || op.results.empty();
  return kernel.shape(takes_in ? op.operands[0] : op.result());
}

int Grid::add(const Layout& layout) {
  const auto position = std::ranges::find(layouts, layout) - layouts.begin();
  if (position == std::ssize(layouts)) layouts.push_back(layout);
  return static_cast<int>(position);
}

int Grid::add(Buffer buffer) {
  buffers.push_back(std::move(buffer));
  return static_cast<int>(buffers.size() - 1);
}

std::optional<Layout> left_layout(const Grid& grid, const Dot& dot) {
  Layout layout = grid.layouts[dot.layout];
  layout.is_transposed = dot.is_transposed[0];
  const bool fits = dot.instruction->takes_left_from_registers && layout.across == 1 &&
                    dot.depth % dot.instruction->depth == 0;
  return fits ? std::optional(layout) : std::nullopt;
}

void Grid::remark(ir::Location where, std::string message, std::string note, bool is_warning) {
  const auto is_same = [&](const Remark& other) {
    return other.location.file == where.file && other.location.offset == where.offset &&
           other.message == message;
  };
  if (std::ranges::none_of(remarks, is_same))
    remarks.push_back({where, std::move(message), std::move(note), is_warning});
}

}  // namespace kiln::codegen::cuda
