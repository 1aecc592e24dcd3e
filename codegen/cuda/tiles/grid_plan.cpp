#include "codegen/cuda/tiles/grid_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "codegen/cuda/tiles/late_joins.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda::tiles {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

// Twice the registers that a thread has. Beyond this NVRTC takes minutes to spill them.
constexpr int most_slots = 512;

constexpr int row_ring_depth = 4;

/// Whether a thread that holds no tile can work out any place of the value.
bool is_known_to_producer(const GridPlan& plan, Value value) {
  std::set<Value> seen;
  for (std::vector pending{value}; !pending.empty();) {
    value = pending.back();
    pending.pop_back();
    if (!seen.insert(value).second) continue;
    if (!plan.kernel.shape(value).is_tile()) {
      if (plan.dependences[value].on(ir::Dependence::element)) return false;
      continue;
    }
    if (!plan.residences.is_addressable(value)) return false;
    const std::vector<Value>& operands = plan.residences.definition(value)->operands;
    pending.insert(pending.end(), operands.begin(), operands.end());
  }
  return true;
}

/// Whether the producer can issue the read as boxes, with a lane for each.
bool suits_producer(const GridPlan& plan, const Op& read) {
  if (read.row_axis < 0) return false;
  const std::span<const Value> corner = ir::TileAccess(read).corner();
  return corner.size() <= 5 && plan.kernel.shape(read.result()).rows <= 256 &&
         read.box_rows % 8 == 0 && std::all_of(corner.begin(), corner.end(), [&](Value index) {
           return is_known_to_producer(plan, index);
         });
}

/// Every warp needs all of such a row, and would have to hold it from long before its use.
bool is_fetched_row(const GridPlan& plan, const Op& loop, const Op& op) {
  if (!plan.is_hopper || loop.code != Opcode::loop || op.code != Opcode::read) return false;
  const auto [rows, columns] = plan.kernel.shape(op.result());
  const std::vector<Op>& round = loop.blocks[0].ops;
  return rows == 1 && columns % 32 == 0 && columns <= 256 &&
         size_of(plan.kernel.dtype(op.result())) == 4 &&
         plan.residences[op.result()] == Residence::held &&
         plan.residences.columns_alike(op) == 1 && is_known_to_producer(plan, op.result()) &&
         std::any_of(round.begin(), round.end(),
                     [&](const Op& other) { return plan.is_staged(other); });
}

bool suits_hopper(const GridPlan& plan) {
  if (plan.layout.warps() % 4 != 0 || plan.layout.warps() > 16) return false;
  // ptxas must fit each wgmma into an even share of the registers: 128 with three groups and a
  // producer, and 96 with four.
  const int most_columns = std::min(256, 384 - 16 * plan.layout.warps());
  const auto is_staged = [&](const Op& op) { return plan.is_staged(op); };
  const auto is_unsuited = [&](const Op& op) {
    if (op.code == Opcode::dot) {
      return !ir::is_half(plan.kernel.dtype(op.operands[0])) ||
             plan.kernel.shape(op.result()).columns > most_columns;
    }
    if (op.code == Opcode::branch || op.code == Opcode::loop) {
      return plan.dependences.of_control(op).on(ir::Dependence::element) && contains(op, is_staged);
    }
    // A barrier orders a write after reads of the same tensor, and the producer takes no part in
    // it.
    return op.code == Opcode::barrier || (is_staged(op) && !suits_producer(plan, op));
  };
  return contains(plan.grid, is_staged) && !contains(plan.grid, is_unsuited);
}

/// Whether only inner loops use the tile, and only as the left operand of a dot.
bool is_reused_on_the_left(const GridPlan& plan, const ir::Block& block, Value tile) {
  const auto is_other_use = [&](const Op& dot) {
    return dot.code == Opcode::dot && plan.residences.consumes(dot, tile) &&
           (dot.operands[0] != tile || plan.residences.operand_of(dot, 1).tile == tile);
  };
  return std::none_of(block.ops.begin(), block.ops.end(), [&](const Op& op) {
    return op.code == Opcode::loop ? contains(op, is_other_use)
                                   : plan.residences.consumes(op, tile);
  });
}

void find_rings(GridPlan& plan, const Op& owner) {
  std::set<Value> bound;
  if (owner.code == Opcode::loop && !plan.is_hopper) bound = bound_to_their_round(plan, owner);
  for (const ir::Block& block : owner.blocks) {
    for (const Op& op : block.ops) {
      if (!op.blocks.empty()) find_rings(plan, op);
      if (is_fetched_row(plan, owner, op)) {
        const ir::Shape shape = plan.kernel.shape(op.result());
        plan.rings.push_back({.read = &op,
                              .loop = &owner,
                              .tile = {shape, DType::f32},
                              .depth = row_ring_depth,
                              .is_row = true,
                              .bytes = 4 * shape.columns});
      }
      // Each warp adds its own band of rows.
      if (plan.adds_in_bulk(op)) plan.boxes.push_back({&op, 16});
      if (!plan.is_staged(op)) continue;
      const bool loads_ahead = owner.code == Opcode::loop && !bound.contains(op.result());
      plan.rings.push_back(
          {&op, loads_ahead ? &owner : nullptr,
           SharedTile(plan.kernel.shape(op.result()), plan.kernel.dtype(op.result()))});
      if (!plan.is_hopper) continue;
      Ring& ring = plan.rings.back();
      ring.moves_to_registers =
          plan.grid.schedule.left_in_registers && is_reused_on_the_left(plan, block, op.result());
      plan.boxes.push_back({&op, ring.tile.rows});
      if (ring.is_gathered()) plan.boxes.push_back({&op, op.box_rows});
    }
  }
}

int exchange_bytes(const GridPlan& plan, const Op& reduction) {
  const Layout& layout = plan.layout;
  const bool along_row = is_row_reduction(reduction.code);
  if (along_row ? layout.lanes <= 32 : layout.threads == std::max(layout.lanes, 32)) return 0;
  const int kept = along_row ? 1 : std::min(layout.lanes, 32);
  return layout.slots(plan.kernel.shape(reduction.result())) * layout.warps() * kept *
         static_cast<int>(size_of(plan.kernel.dtype(reduction.result())));
}

/// Returns where they end.
int place_buffers(GridPlan& plan) {
  int end = 0;
  const auto place = [&](const Op& op, std::size_t side, int bytes) {
    plan.buffers[{&op, side}] = std::exchange(end, end + ceil_div(bytes, 1024) * 1024);
  };
  const auto bytes_of = [&](Value tile) {
    return SharedTile(plan.kernel.shape(tile), plan.kernel.dtype(tile)).bytes();
  };
  walk(plan.grid.blocks[0], [&](const Op& op) {
    if (is_row_reduction(op.code) || is_column_reduction(op.code))
      place(op, 0, exchange_bytes(plan, op));
    if (plan.adds_in_bulk(op))
      place(op, 0, SharedTile(shape_of_access(plan.kernel, op), DType::f32).bytes());
    if (op.code == Opcode::transpose && plan.residences[op.result()] == Residence::held)
      place(op, 0, bytes_of(op.operands[0]));
    for (std::size_t side = 0; op.code == Opcode::dot && side < 2; ++side) {
      const Value tile = plan.residences.operand_of(op, side).tile;
      if (plan.residences[tile] == Residence::staged ||
          (side == 0 && plan.has_left_in_registers(op)))
        continue;
      place(op, side, bytes_of(tile));
    }
  });
  return end;
}

void place_rings(GridPlan& plan, int start, int stages, int depth_outside_loops) {
  int end = start;
  // Rows come last, since tiles must start at multiples of 1024.
  for (const bool rows : {false, true}) {
    for (Ring& ring : plan.rings) {
      if (ring.is_row != rows) continue;
      if (!rows) ring.depth = ring.loop != nullptr ? stages : depth_outside_loops;
      ring.offset = std::exchange(end, end + ring.depth * ring.bytes);
    }
  }
  if (plan.is_hopper) {
    for (Ring& ring : plan.rings) ring.barriers = std::exchange(end, end + 16 * ring.depth);
    plan.programs_barriers = std::exchange(end, end + 16 * program_ring_depth);
    plan.programs_offset = std::exchange(end, end + 4 * program_ring_depth);
  }
  plan.shared_bytes = end;
}

/// Plans the rings and the buffers afresh, and tells whether they fit.
bool fit_shared_memory(GridPlan& plan, const ir::Program& program) {
  plan.rings.clear();
  plan.boxes.clear();
  plan.buffers.clear();
  find_rings(plan, plan.grid);
  const int start = place_buffers(plan);
  for (int stages = plan.grid.schedule.stages; stages > 0; --stages) {
    // A second slot lets the next program's first tiles arrive while this one ends.
    for (int outside = plan.is_persistent() ? 2 : 1; outside > 0; --outside) {
      place_rings(plan, start, stages, outside);
      if (plan.shared_bytes <= program.shared_bytes) return true;
    }
  }
  return false;
}

void check_registers(const GridPlan& plan) {
  walk(plan.grid.blocks[0], [&](const Op& op) {
    if (op.results.empty() ? op.code != Opcode::write : plan.residences.demands(op.result()) == 0)
      return;
    const ir::Shape shape =
        op.results.empty() ? shape_of_access(plan.kernel, op) : plan.kernel.shape(op.result());
    if (plan.layout.slots(shape) <= most_slots) return;
    ir::fail(op.location,
             fmt::format("a tile of {} x {} needs {} registers in each of {} threads", shape.rows,
                         shape.columns, plan.layout.slots(shape), plan.layout.threads),
             "make the tile smaller, or raise 'warps' in the schedule");
  });
}

}  // namespace

const Ring& GridPlan::ring_of(Value tile) const {
  return *std::find_if(rings.begin(), rings.end(),
                       [&](const Ring& ring) { return ring.read->result() == tile; });
}

bool GridPlan::is_staged(const Op& op) const {
  return op.code == Opcode::read && residences[op.result()] == Residence::staged;
}

bool GridPlan::has_ring(const Op& op) const {
  return op.code == Opcode::read && std::any_of(rings.begin(), rings.end(), [&](const Ring& ring) {
           return ring.read->result() == op.result();
         });
}

bool GridPlan::adds_in_bulk(const Op& op) const {
  if (!may_add_in_bulk || op.code != Opcode::write || op.row_axis < 0) return false;
  const ir::TileAccess access(op);
  const auto [rows, columns] = shape_of_access(kernel, op);
  return kernel.dtype(access.value()) == DType::f32 && access.corner().size() <= 5 &&
         residences.is_constant(access.where(), 1) && rows % layout.row_period() == 0 &&
         columns % 32 == 0 && op.box_rows % 16 == 0 &&
         kernel.shape(access.offset()) == ir::Shape{rows, columns} &&
         residences.is_addressable(access.offset()) && residences.is_addressable(access.mask());
}

bool GridPlan::has_left_in_registers(const Op& dot) const {
  const DotOperand left = residences.operand_of(dot, 0);
  if (residences[left.tile] == Residence::staged) return ring_of(left.tile).moves_to_registers;
  return ir::is_half(kernel.dtype(left.tile)) && !left.is_transposed;
}

std::set<Value> bound_to_their_round(const GridPlan& plan, const Op& loop) {
  const ir::Block& body = loop.blocks[0];
  std::set<Value> bound(body.arguments.begin() + 1, body.arguments.end());
  for (const Op& op : body.ops) {
    const std::vector<Value> needs = captures_of(op);
    const bool works_on_tiles = plan.dependences.of_all(op.results).on(ir::Dependence::element);
    const bool is_formula = op.blocks.empty() && !op.results.empty() &&
                            plan.kernel.shape(op.result()).is_tile() &&
                            plan.residences.is_addressable(op.result());
    if (has_effect(op) || (works_on_tiles && !is_formula) ||
        std::any_of(needs.begin(), needs.end(),
                    [&](Value value) { return bound.contains(value); })) {
      bound.insert(op.results.begin(), op.results.end());
    }
  }
  return bound;
}

GridPlan plan_grid(const ir::Program& program, const ir::Stage& stage) {
  const ir::Kernel& kernel = program.kernel;
  const Op& grid = stage.parallel_op();
  if (program.sm < 80) {
    ir::fail(
        grid.location,
        fmt::format("a 'grid' needs a GPU of sm_80 or later, but this one is sm_{}", program.sm),
        "the kernel runs on the CPU, and kernels with only 'each' run on this GPU");
  }
  GridPlan plan{
      kernel, grid, {kernel, stage.body}, {kernel, stage.body}, choose_layout(kernel, grid)};
  check_registers(plan);
  if (plan.layout.is_accumulator) plan.late_joins = find_late_joins(kernel, grid, plan.residences);
  plan.is_hopper = program.sm == 90 && suits_hopper(plan);
  for (const bool may_add_in_bulk : {plan.is_hopper, false}) {
    plan.may_add_in_bulk = may_add_in_bulk;
    if (fit_shared_memory(plan, program)) return plan;
  }
  ir::fail(grid.location,
           fmt::format("this grid needs {} bytes of shared memory, but sm_{} has {}",
                       plan.shared_bytes, program.sm, program.shared_bytes),
           "use smaller tiles, above all in 'dot' and 'transpose'; target_shared_bytes() tells how "
           "much there is");
}

}  // namespace kiln::codegen::cuda::tiles
