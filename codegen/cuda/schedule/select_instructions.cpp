#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "codegen/cuda/schedule/addressing.hpp"
#include "codegen/cuda/schedule/passes.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {
namespace {

int warps_without_dots(const Grid& grid) {
  Shape largest;
  int vector = 4;
  walk(grid.program(), [&](const Op& op) {
    if (op.code != Opcode::read && op.code != Opcode::write) return;
    largest = largest | shape_of_access(grid.kernel, op);
    vector = std::max(vector, grid.wants_realigning(op) ? 8 : op.pattern.vector);
  });
  const auto threads = std::bit_ceil<unsigned>(ceil_div(largest.columns, vector)) *
                       std::bit_ceil<unsigned>(largest.rows);
  // A thread with up to four vectors has more loads in flight, and fewer partners in a reduction.
  const int most = threads > 4 * 32 * (usual_warps / 2) ? usual_warps : usual_warps / 2;
  return std::clamp(static_cast<int>(threads) / 32 / grid.blocks, 1, most);
}

/// A warp for each band of the largest result, and more where registers or wgmma want them.
int choose_warps(const Grid& grid) {
  constexpr int most_accumulators = 192;
  Shape largest{0, 0};
  int elements = 0;
  walk(grid.program(), [&](const Op& op) {
    if (op.code != Opcode::dot) return;
    const Shape shape = grid.kernel.shape(op.result());
    if (shape.size() > largest.size()) largest = shape;
    if (ir::is_half(grid.kernel.dtype(op.operands[0]))) elements += shape.size();
  });
  if (largest.size() == 0) return warps_without_dots(grid);
  const int bands = ceil_div(largest.rows, 16);
  int warps = bands <= 12 ? bands : usual_warps;
  if (elements > 0 && std::max(largest.rows, largest.columns) >= 64)
    warps = grid.features.has_wgmma ? round_up(warps, 4) : std::max(warps, 4);
  // Beside a producer, three groups have too few registers for large results.
  if (largest.size() / (32 * warps) > most_accumulators / 2) warps = std::min(warps, usual_warps);
  while (2 * warps <= usual_warps && elements / (32 * warps) > most_accumulators) warps *= 2;
  return warps;
}

class DotSelector {
 public:
  DotSelector(Grid& grid, const std::vector<const Op*>& definitions, Op& op)
      : grid_(grid), op_(op), shape_(grid.kernel.shape(op.result())) {
    dot_.depth = grid.kernel.shape(op.operands[0]).columns;
    for (const int side : {0, 1}) {
      Value& factor = op.operands[side];
      while (definitions[factor] != nullptr && definitions[factor]->code == Opcode::transpose) {
        factor = definitions[factor]->operands[0];
        dot_.is_transposed[side] = !dot_.is_transposed[side];
      }
    }
  }

  void select() {
    const DType dtype = grid_.kernel.dtype(op_.operands[0]);
    // Each thread that meets a vector must hold it, which tensor cores do not see to.
    const bool has_vectors = std::min({shape_.rows, shape_.columns, dot_.depth}) == 1;
    for (const DotInstruction& instruction : dot_instructions) {
      if (!(grid_.features.*instruction.feature) || !instruction.factors.contains(dtype) ||
          (instruction.uses_tensor_cores() && has_vectors)) {
        continue;
      }
      try_layouts(instruction, false);
      if (instruction.warps > 1) try_layouts(instruction, true);
    }
    if (layout_.is_transposed) {
      std::swap(op_.operands[0], op_.operands[1]);
      dot_.is_transposed = {!dot_.is_transposed[1], !dot_.is_transposed[0]};
    }
    dot_.shape = layout_.orient(shape_);
    op_.attributes = {.layout = dot_.layout = grid_.add(layout_),
                      .number = static_cast<int>(grid_.dots.size())};
    grid_.dots.push_back(dot_);
    if (ir::is_half(dtype)) remark();
  }

 private:
  void try_layouts(const DotInstruction& instruction, bool is_transposed) {
    const int warps = grid_.warps();
    for (int down = warps; down > 0; --down) {
      for (int across = 1; across * down <= warps; ++across) {
        if (down % instruction.warps != 0 || warps % (across * down) != 0) continue;
        const Layout layout{Layout::Kind::mma, 32 * down * across, across, 2, is_transposed};
        const std::optional<int> cost = cost_of(instruction, layout);
        if (!cost || (dot_.instruction != nullptr && *cost >= cost_)) continue;
        dot_.instruction = &instruction;
        layout_ = layout;
        cost_ = *cost;
      }
    }
  }

  [[nodiscard]] std::optional<int> cost_of(const DotInstruction& instruction,
                                           const Layout& layout) const {
    const Shape shape = layout.orient(shape_);
    const int share = layout.warp_columns(shape);
    int most = instruction.most_columns;
    // ptxas must fit each wgmma into an even share of the registers: 128 with three groups and a
    // producer, and 96 with four.
    if (instruction.is_async) most = std::min(most, 384 - 16 * grid_.warps());
    if (share > most) return std::nullopt;
    if (layout.across > 1) {
      // A descriptor steps from panel to panel only from the start of one.
      const bool lies_in_panels =
          layout.is_transposed ? dot_.is_transposed[0] : !dot_.is_transposed[1];
      if (share % instruction.share_step != 0 ||
          (instruction.is_async && lies_in_panels && share % 64 != 0 && share != 32)) {
        return std::nullopt;
      }
    }
    // Each band loads its left factor anew, and a transposed result is slower to store.
    const int bands = ceil_div(shape.rows, layout.row_period());
    return bands * (share + 16) * instruction.cost * (layout.is_transposed ? 5 : 4);
  }

  void remark() {
    if (!dot_.instruction->uses_tensor_cores()) {
      grid_.remark(op_.location, "this 'dot' has a side of 1, and uses no tensor cores",
                   "multiply and use 'row_sum', or take 8 rows or columns at once");
    } else if (grid_.features.has_wgmma && !dot_.instruction->is_async &&
               std::max(shape_.rows, shape_.columns) >= 64) {
      const bool lacks_group = grid_.warps() % 4 != 0;
      grid_.remark(op_.location,
                   fmt::format("this 'dot' uses mma.sync and not wgmma, {}",
                               lacks_group ? "which needs warps in groups of four"
                                           : "whose tiles would not fit it"),
                   lacks_group ? "set 'warps' in the schedule to a multiple of 4"
                               : "give it a multiple of 64 rows, and at most 256 columns for each "
                                 "group of four warps");
    }
  }

  Grid& grid_;
  Op& op_;
  Shape shape_;
  Dot dot_;
  Layout layout_;
  int cost_ = 0;
};

}  // namespace

Grid select_instructions(Grid grid) {
  const int warps = grid.schedule.warps > 0 ? grid.schedule.warps : choose_warps(grid);
  grid.roles = {{"consumers", warps * grid.blocks}};
  const Addressing addressing(grid);
  for (Value value = 0; value < grid.kernel.values.size(); ++value) {
    if (!addressing.is_formula(value)) grid.kernel.values[value].storage = Storage::registers;
  }
  const std::vector<const Op*> definitions = definitions_in(grid.kernel, grid.kernel.body);
  walk(grid.program(), [&](Op& op) {
    if (op.code == Opcode::dot) DotSelector(grid, definitions, op).select();
  });
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
