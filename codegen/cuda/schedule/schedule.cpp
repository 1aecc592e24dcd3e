#include "codegen/cuda/schedule/schedule.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>

#include "codegen/cuda/schedule/passes.hpp"
#include "codegen/cuda/schedule/spread.hpp"

namespace kiln::codegen::cuda {
namespace {

struct Pass {
  std::string_view name;
  Grid (*run)(Grid);
};

constexpr std::array passes{
    Pass{"remark_on_spellings", remark_on_spellings},
    Pass{"stage_loads", stage_loads},
    Pass{"assign_layouts", assign_layouts},
    Pass{"drop_private_barriers", drop_private_barriers},
    Pass{"shuffle_gathers", shuffle_gathers},
    Pass{"hoist_factors", hoist_factors},
    Pass{"convert_layouts", convert_layouts},
    Pass{"defer_reductions", defer_reductions},
    Pass{"skip_idle_rows", skip_idle_rows},
    Pass{"store_by_tma", store_by_tma},
    Pass{"sink_to_users", sink_to_users},
    Pass{"place_waits", place_waits},
    Pass{"specialize_warps", specialize_warps},
    Pass{"multicast_loads", multicast_loads},
    Pass{"delay_dots", delay_dots},
    Pass{"split_long_sums", split_long_sums},
    Pass{"unswitch_loops", unswitch_loops},
    Pass{"prefetch_loads", prefetch_loads},
    Pass{"start_dots", start_dots},
    Pass{"allocate_shared_memory", allocate_shared_memory},
    Pass{"place_barriers", place_barriers},
};

Grid grid_of(const ir::Program& program, const ir::Stage& stage) {
  const ir::Op& op = stage.parallel_op();
  Grid grid{.kernel = {.name = program.kernel.name,
                       .location = program.kernel.location,
                       .dimensions = program.kernel.dimensions,
                       .parameters = program.kernel.parameters,
                       .values = program.kernel.values,
                       .body = stage.body},
            .host = &program.kernel.body,
            .location = op.location,
            .schedule = op.schedule,
            .features = features_of(program.sm),
            .most_shared_bytes = program.shared_bytes};
  for (const auto* inputs : {&stage.shared_inputs, &stage.member_inputs}) {
    for (const ir::Value value : *inputs) grid.kernel.inputs.push_back({value});
  }
  if (program.is_list) grid.member_inputs = stage.member_inputs;
  if (!grid.features.has_tiles) {
    ir::fail(
        op.location,
        fmt::format("a 'grid' needs a GPU of sm_80 or later, but this one is sm_{}", program.sm),
        "the kernel runs on the CPU, and kernels with only 'each' run on this GPU");
  }
  return grid;
}

/// Up to four, but where several blocks could share a processor, no more than leaves them room.
int choose_stages(Grid grid, int shared_bytes) {
  grid.budget = {.stages = 4, .slots_outside_loops = 2, .stores_by_tma = false};
  grid = stage_loads(std::move(grid));
  int room = 48 * 1024;
  if (grid.has_producer())
    room = grid.groups() * grid.occupancy() > 1 ? shared_bytes - 4096 : shared_bytes / 2;
  room = std::min(room, shared_bytes);
  for (int stages = 4; stages > 2; --stages) {
    if (grid.lasting_bytes() <= room) return stages;
    for (Buffer& buffer : grid.buffers) buffer.depth -= buffer.depth == stages ? 1 : 0;
  }
  return 2;
}

/// The best first.
std::vector<Budget> budgets_for(int stages) {
  std::vector<Budget> budgets{{stages, 2, true, true, true}};
  const auto add = [&](int most, int least, bool stages_all_loads, bool adds_by_tma) {
    for (int count = most; count >= least; --count) {
      for (const int outside : {2, 1})
        budgets.push_back({count, outside, stages_all_loads, adds_by_tma, false});
    }
  };
  add(stages, 2, true, true);
  add(stages, 2, true, false);
  add(stages, 2, false, false);
  add(1, 1, true, true);
  add(1, 1, false, false);
  return budgets;
}

Grid run_passes(Grid start, const ir::Program& program, const PassObserver& observe) {
  const Grid unscheduled = start.schedule.occupancy > 1 ? start : Grid{};
  start = select_instructions(std::move(start));
  if (observe) observe("select_instructions", start);
  start = promote_sums(std::move(start));
  if (observe) observe("promote_sums", start);
  const int asked = start.schedule.stages;
  const int occupancy = start.occupancy();
  // The driver keeps 1 KiB for each block.
  const int room = (program.shared_bytes + 1024) / occupancy - 1024;
  start.most_shared_bytes = room;
  int least_bytes = 0;
  const std::vector<Budget> budgets = budgets_for(asked > 0 ? asked : choose_stages(start, room));
  for (const Budget& budget : budgets) {
    Grid grid = start;
    grid.budget = budget;
    for (const Pass& pass : passes) {
      grid = pass.run(std::move(grid));
      if (observe) observe(pass.name, grid);
      if (&budget != &budgets.back() && grid.lasting_bytes() > room) {
        grid.shared_bytes = grid.lasting_bytes();
        break;
      }
    }
    least_bytes = grid.shared_bytes;
    if (least_bytes > room) continue;
    if (budget.stages < std::max(asked, 2) && asked != 1) {
      grid.remark(grid.location,
                  fmt::format("shared memory has room for only {} stage{} of this grid's loads",
                              budget.stages, budget.stages == 1 ? "" : "s"),
                  "smaller tiles in 'dot' leave room for more");
    }
    verify(grid);
    return grid;
  }
  if (occupancy > 1) {
    start = unscheduled;
    start.schedule.occupancy = occupancy - 1;
    start.remark(start.location,
                 fmt::format("shared memory has no room for an occupancy of {}", occupancy));
    return run_passes(std::move(start), program, observe);
  }
  ir::fail(start.location,
           fmt::format("this grid needs {} bytes of shared memory, but sm_{} has {}", least_bytes,
                       program.sm, program.shared_bytes),
           "use smaller tiles, above all in 'dot' and 'transpose'; target_shared_bytes() tells how "
           "much there is");
}

}  // namespace

Grid schedule(const ir::Program& program, const ir::Stage& stage, const PassObserver& observe) {
  Grid grid = grid_of(program, stage);
  if (const ir::Schedule wanted = spread_schedule(grid); wanted.blocks > 1) {
    Grid spread = grid;
    spread.schedule = wanted;
    const int blocks = spread.blocks = wanted.blocks;
    spread = run_passes(std::move(spread), program, observe);
    const std::optional<std::string> obstacle = why_not_spread(spread);
    if (!obstacle) return spread;
    grid.remark(grid.location,
                fmt::format("each program runs on one block, and not {}: {}", blocks, *obstacle));
  }
  return run_passes(std::move(grid), program, observe);
}

}  // namespace kiln::codegen::cuda
