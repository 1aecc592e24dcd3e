#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {
namespace {

/// Whether each element of the tensor that the access touches belongs to one thread.
bool has_one_owner(const Grid& grid, const Op& access) {
  if (access.attributes.layout < 0) return false;
  const Layout& layout = grid.layouts[access.attributes.layout];
  const Shape shape = grid.extent_of(access);
  const ir::AccessPattern& pattern = access.pattern;
  const bool is_box = pattern.row_axis >= 0 && pattern.box_rows == shape.rows && shape.rows > 1;
  const bool is_row = shape.rows == 1 && pattern.has_adjacent_columns && layout.row_period() == 1;
  return (is_box || is_row) && shape.columns > 1 && layout.threads == 32 * grid.warps();
}

}  // namespace

Grid drop_private_barriers(Grid grid) {
  std::vector<Op>& ops = grid.program().ops;
  std::map<int, std::vector<const Op*>> accesses;
  walk(grid.program(), [&](const Op& op) {
    if (op.code == Opcode::read || op.code == Opcode::write) accesses[op.parameter].push_back(&op);
  });
  std::vector<bool> is_dropped(ops.size());
  for (auto write = ops.begin(); write != ops.end(); ++write) {
    if (write->code != Opcode::write || write->is_atomic || !has_one_owner(grid, *write)) continue;
    const std::vector<const Op*>& all = accesses[write->parameter];
    const auto is_alike = [&](const Op* other) {
      return other->operands[1] == write->operands[1] && !other->is_atomic &&
             other->attributes.layout == write->attributes.layout &&
             grid.extent_of(*other) == grid.extent_of(*write);
    };
    // Its own two stand next to it, with only the arithmetic of its indices between.
    const auto is_effect = [](const Op& op) { return has_effect(op); };
    const auto before = std::find_if(std::make_reverse_iterator(write), ops.rend(), is_effect);
    const auto after = write + 1;
    if (all.size() < 2 || all.front()->code != Opcode::read ||
        !std::ranges::all_of(all, is_alike) || before == ops.rend() ||
        before->code != Opcode::barrier || after == ops.end() || after->code != Opcode::barrier) {
      continue;
    }
    is_dropped[&*before - ops.data()] = is_dropped[after - ops.begin()] = true;
  }
  std::vector<Op> old = std::exchange(ops, {});
  for (std::size_t i = 0; i < old.size(); ++i) {
    if (!is_dropped[i]) ops.push_back(std::move(old[i]));
  }
  return grid;
}

}  // namespace kiln::codegen::cuda
