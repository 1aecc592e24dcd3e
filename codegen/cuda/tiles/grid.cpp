#include "codegen/cuda/tiles/grid.hpp"

#include "codegen/cuda/tiles/hopper.hpp"
#include "codegen/cuda/tiles/program_writer.hpp"

namespace kiln::codegen::cuda::tiles {

namespace {

const ScratchPlan* find_scratch(const ir::Kernel& kernel, const Plan& plan, int parameter) {
  std::size_t earlier = 0;
  for (const ir::Op& op : kernel.body.ops) {
    if (op.code != ir::Opcode::scratch) continue;
    if (op.parameter == parameter) return &plan.scratch[earlier];
    ++earlier;
  }
  return nullptr;
}

}  // namespace

void describe_launch(const GridPlan& grid, Plan& plan, Launch& launch) {
  using Kind = ir::Input::Kind;
  const auto word_for = [&](Kind kind, int index, int axis = 0) {
    plan.inputs.push_back({ir::no_value, kind, index, axis});
    return static_cast<Word>(plan.record_size() - 1);
  };
  launch.chunk = 1;
  launch.threads = grid.layout.threads + (grid.is_hopper ? 128 : 0);
  launch.local_bytes = grid.shared_bytes;
  launch.is_persistent = grid.is_persistent();
  launch.has_counter = grid.is_balanced();
  if (launch.has_counter) launch.member.push_back(word_for(Kind::counter, launch.number));

  for (const auto [box, rows] : grid.boxes) {
    const ir::Parameter& tensor = grid.kernel.parameters[box->parameter];
    TensorMapPlan& map = launch.maps.emplace_back();
    const ScratchPlan* scratch = find_scratch(grid.kernel, plan, box->parameter);
    map.address = scratch != nullptr ? scratch->address : word_for(Kind::argument, box->parameter);
    map.dtype = tensor.type.dtype;
    for (auto axis = static_cast<int>(tensor.rank()); axis-- > 0;) {
      map.box.push_back(axis == box->row_axis ? rows : 1);
      if (scratch != nullptr) {
        map.extents.push_back(scratch->extents[axis]);
        continue;
      }
      map.extents.push_back(word_for(Kind::extent, box->parameter, axis));
      map.strides.push_back(word_for(Kind::stride, box->parameter, axis));
    }
    map.box.front() = 128 / size_of(map.dtype);
  }
}

void declare_helpers(const GridPlan& grid, detail::CodeWriter& out) {
  walk(grid.grid.blocks[0], [&](const ir::Op& op) {
    if (grid.is_hopper && op.code == ir::Opcode::dot) declare_step(grid, op, out);
  });
}

void declare_tensor_maps(const GridPlan& grid, detail::CodeWriter& out) {
  for (const Box box : grid.boxes) out.line("TensorMap {};", map_name(grid, box));
}

void declare_counter(const GridPlan& grid, detail::CodeWriter& out) {
  if (grid.is_balanced()) out.line("u32* counter;");
}

void emit_grid(const GridPlan& grid, Statements& statements, detail::CodeWriter& out) {
  grid.is_hopper ? emit_hopper(grid, statements, out) : emit_portable(grid, statements, out);
}

}  // namespace kiln::codegen::cuda::tiles
