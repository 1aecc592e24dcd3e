#include "codegen/cuda/print/grid.hpp"

#include <algorithm>

#include "codegen/cuda/print/printer.hpp"

namespace kiln::codegen::cuda {
namespace {

const ScratchPlan* find_scratch(const Grid& grid, const Plan& plan, int parameter) {
  std::size_t earlier = 0;
  for (const Op& op : grid.host->ops) {
    if (op.code != Opcode::scratch) continue;
    if (op.parameter == parameter) return &plan.scratch[earlier];
    ++earlier;
  }
  return nullptr;
}

}  // namespace

std::vector<TensorMap> tensor_maps_of(const Grid& grid) {
  std::vector<TensorMap> maps;
  walk(grid.kernel.body, [&](const Op& op) {
    if (op.code != Opcode::copy && op.code != Opcode::store_async) return;
    const int buffer = grid.kernel.values[op.operands.back()].home;
    const auto add = [&](int rows) {
      const TensorMap map{buffer, op.parameter, op.pattern.row_axis, rows};
      if (std::ranges::count(maps, map) == 0) maps.push_back(map);
    };
    // Each warp stores its own band of rows.
    if (op.code == Opcode::store_async) return add(16);
    if (grid.buffers[buffer].fill != Buffer::Fill::tma) return;
    if (op.attributes.flag) return add(op.pattern.box_rows / 2);
    add(grid.buffers[buffer].shape.rows);
    add(op.pattern.box_rows);
  });
  return maps;
}

void describe_launch(const Grid& grid, const ir::Stage& stage, Plan& plan, Launch& launch) {
  using Kind = ir::Input::Kind;
  const auto word_for = [&](Kind kind, int index, int axis = 0) {
    plan.inputs.push_back({no_value, kind, index, axis});
    return static_cast<Word>(plan.record_size() - 1);
  };
  launch.chunk = 1;
  launch.threads = grid.threads();
  launch.local_bytes = grid.shared_bytes;
  launch.is_persistent = grid.is_persistent();
  launch.cluster_size = grid.cluster * grid.blocks;
  launch.blocks_of_item = grid.blocks;
  launch.has_counter = grid.is_balanced();
  launch.starts_early = grid.features.has_dependent_launch;
  if (launch.has_counter) launch.member.push_back(word_for(Kind::counter, launch.number));

  for (const TensorMap& box : tensor_maps_of(grid)) {
    const int parameter =
        stage.repetition ? stage.repetition->tensors.at(box.parameter) : box.parameter;
    const ir::Parameter& tensor = grid.kernel.parameters[parameter];
    TensorMapPlan& map = launch.maps.emplace_back();
    const ScratchPlan* scratch = find_scratch(grid, plan, parameter);
    map.address = scratch != nullptr ? scratch->address : word_for(Kind::argument, parameter);
    map.dtype = tensor.type.dtype;
    map.is_read = grid.buffers[box.buffer].fill == Buffer::Fill::tma;
    for (auto axis = static_cast<int>(tensor.rank()); axis-- > 0;) {
      map.box.push_back(axis == box.row_axis ? box.rows : 1);
      if (scratch != nullptr) {
        map.extents.push_back(scratch->extents[axis]);
        continue;
      }
      map.extents.push_back(word_for(Kind::extent, parameter, tensor.given_axis(axis)));
      map.strides.push_back(word_for(Kind::stride, parameter, tensor.given_axis(axis)));
    }
    map.box.front() = grid.buffers[box.buffer].panel_columns();
  }
}

std::vector<std::string_view> headers_of(const Grid& grid) {
  const auto is_synchronous = [](const Dot& dot) { return !dot.instruction->is_async; };
  const auto takes_bytes = [](const Dot& dot) { return dot.instruction->depth == 32; };
  const auto is_typed = [&](const Op& op) {
    if (!is_dot(op)) return false;
    const Dot& dot = grid.dot_of(op);
    return size_of(grid.kernel.dtype(op.operands[0])) == 1 ||
           (is_synchronous(dot) && dot.instruction->method != DotInstruction::Method::whole);
  };
  const bool has_typed_dots = std::ranges::any_of(
      grid.kernel.body.ops, [&](const Op& op) { return contains(op, is_typed); });
  std::vector<std::string_view> headers{"tiles.cuh", "shared_memory.cuh"};
  if (grid.blocks > 1) headers.emplace_back("cluster.cuh");
  if (std::ranges::any_of(grid.layouts, [](const Layout& layout) { return layout.run > 0; }))
    headers.emplace_back("unaligned.cuh");
  if (grid.crosses_members()) headers.emplace_back("lists.cuh");
  if (!grid.long_sums.empty()) headers.emplace_back("long_sums.cuh");
  if (has_typed_dots || std::ranges::any_of(grid.dots, is_synchronous))
    headers.emplace_back("mma_sync.cuh");
  if (has_typed_dots) headers.emplace_back("typed_dots.cuh");
  const auto widens = [&](const Op& op) {
    return op.code == Opcode::dot && ir::is_quarter(grid.kernel.dtype(op.operands[1]));
  };
  if (std::ranges::any_of(grid.kernel.body.ops, [&](const Op& op) { return contains(op, widens); }))
    headers.emplace_back("widening_dots.cuh");
  if (grid.has_async_dots()) headers.emplace_back("hopper.cuh");
  if (grid.has_async_dots() && std::ranges::any_of(grid.dots, takes_bytes))
    headers.emplace_back("byte_wgmma.cuh");
  return headers;
}

void declare_tensor_maps(const Launch& launch, detail::CodeWriter& out) {
  for (std::size_t i = 0; i < launch.maps.size(); ++i)
    out.line("TensorMap map{}{};", i,
             launch.capacity > 0 ? fmt::format("[{}]", launch.capacity) : "");
}

void declare_counter(const Grid& grid, detail::CodeWriter& out) {
  if (grid.is_balanced()) out.line("u32* counter;");
}

void print_grid(const Grid& grid, Statements& statements, detail::CodeWriter& out) {
  Printer(grid, statements, out).print();
}

}  // namespace kiln::codegen::cuda
