#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <set>
#include <utility>

#include "codegen/cuda/schedule/addressing.hpp"
#include "codegen/cuda/schedule/passes.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {
namespace {

using Definitions = std::vector<const Op*>;
using Method = DotInstruction::Method;

/// The operand of the operation that defines the value, if that is a `code`.
Value source_of(const Definitions& definitions, Value value, Opcode code) {
  const Op* op = value == no_value ? nullptr : definitions[value];
  return op != nullptr && op->code == code ? op->operands[0] : no_value;
}

/// The f32 of which the value keeps only TF32's bits, or no_value.
Value before_tf32(const Grid& grid, const Definitions& definitions, Value value) {
  const Value bits = source_of(definitions, value, Opcode::bitcast);
  const Value whole =
      source_of(definitions, source_of(definitions, bits, Opcode::bit_and), Opcode::bitcast);
  if (whole == no_value || grid.kernel.dtype(whole) != DType::f32) return no_value;
  const Op* mask = definitions[definitions[bits]->operands[1]];
  const bool keeps_tf32 =
      mask != nullptr && mask->code == Opcode::constant && mask->literal.bits == tf32_bits;
  return keeps_tf32 ? whole : no_value;
}

/// A factor, without what an instruction can do to it on the way.
struct Factor {
  Value tile = no_value;
  bool is_transposed = false, is_tf32 = false;
};

Factor bare(const Grid& grid, const Definitions& definitions, Value tile, bool takes_tf32) {
  Factor factor{tile};
  while (true) {
    const Value turned = source_of(definitions, factor.tile, Opcode::transpose);
    const Value whole = takes_tf32 ? before_tf32(grid, definitions, factor.tile) : no_value;
    if (turned == no_value && whole == no_value) return factor;
    factor = {turned != no_value ? turned : whole, factor.is_transposed != (turned != no_value),
              factor.is_tf32 || whole != no_value};
  }
}

/// Each thread that meets a vector must hold it, which tensor cores do not see to.
bool has_vectors(const Grid& grid, const Op& dot) {
  return !grid.kernel.shape(dot.operands[0]).is_matrix() ||
         !grid.kernel.shape(dot.operands[1]).is_matrix();
}

bool is_tf32(const Grid& grid, const Definitions& definitions, const Op& dot) {
  return grid.kernel.dtype(dot.operands[0]) == DType::f32 && !has_vectors(grid, dot) &&
         bare(grid, definitions, dot.operands[0], true).is_tf32 &&
         bare(grid, definitions, dot.operands[1], true).is_tf32;
}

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
int choose_warps(const Grid& grid, const Definitions& definitions) {
  constexpr int most_accumulators = 192;
  Shape largest{0, 0};
  int elements = 0;
  walk(grid.program(), [&](const Op& op) {
    if (op.code != Opcode::dot) return;
    const Shape shape = grid.kernel.shape(op.result());
    if (shape.size() > largest.size()) largest = shape;
    if (grid.kernel.dtype(op.operands[0]) != DType::f32 || is_tf32(grid, definitions, op))
      elements += shape.size();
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
  /// Among dots of other shapes, which it may meet, a dot keeps each row in one warp if it can.
  DotSelector(Grid& grid, const Definitions& definitions, Op& op)
      : grid_(grid),
        op_(op),
        shape_(grid.kernel.shape(op.result())),
        is_tf32_(is_tf32(grid, definitions, op)),
        has_vectors_(has_vectors(grid, op)),
        is_alone_(!contains(grid.kernel.body.ops.back(), [&](const Op& other) {
          return other.code == Opcode::dot && grid.kernel.shape(other.result()) != shape_;
        })) {
    dot_.depth = grid.kernel.shape(op.operands[0]).columns;
    for (const int side : {0, 1}) {
      const Factor factor = bare(grid, definitions, op.operands[side], is_tf32_);
      op.operands[side] = factor.tile;
      dot_.is_transposed[side] = factor.is_transposed;
    }
  }

  void select() {
    const DType dtype = grid_.kernel.dtype(op_.operands[0]);
    for (const DotInstruction& instruction : dot_instructions) {
      const bool takes_type = instruction.factors.contains(dtype) ||
                              (ir::is_quarter(dtype) && instruction.factors.contains(DType::f16));
      if (!(grid_.features.*instruction.feature) || !takes_type ||
          (instruction.method == Method::tf32) != is_tf32_ ||
          (instruction.uses_tensor_cores() && has_vectors_)) {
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
    remark(dtype);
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
    if (instruction.is_async) most = std::min(most, 2 * (grid_.even_registers() - 32));
    if (share > most || (instruction.is_async && share % instruction.share_step != 0))
      return std::nullopt;
    if (instruction.method == Method::split &&
        (layout.padded(shape) != shape || dot_.depth % instruction.depth != 0)) {
      return std::nullopt;
    }
    if (layout.across > 1) {
      // A descriptor steps from panel to panel only from the start of one.
      const bool lies_in_panels =
          instruction.transposes && dot_.depth_runs_down(layout.is_transposed ? 0 : 1);
      if (share % instruction.share_step != 0 ||
          (instruction.is_async && lies_in_panels && share % 64 != 0 && share != 32)) {
        return std::nullopt;
      }
    }
    // Each band loads its left factor anew, and a transposed result is slower to store.
    const int bands = ceil_div(shape.rows, layout.row_period());
    const int lines = is_alone_ ? 16 * bands + share : 0;
    return (bands * (share + 16) * instruction.cost + lines * instruction.line_cost) *
           (layout.is_transposed ? 5 : 4);
  }

  void remark(DType dtype) {
    if (dot_.must_transpose(0) || dot_.must_transpose(1)) {
      grid_.remark(op_.location,
                   fmt::format("a factor of this 'dot' is transposed through registers: tensor "
                               "cores take {} only with the depth along its rows",
                               is_tf32_ ? "TF32" : name_of(dtype)),
                   "give both tensors the depth as their last axis, and write "
                   "dot(a, transpose(b))");
    }
    if (dtype == DType::f32 && !is_tf32_) {
      if (dot_.instruction->uses_tensor_cores() ||
          std::min({shape_.rows, shape_.columns, dot_.depth}) < 16) {
        return;
      }
      grid_.remark(op_.location, "this f32 'dot' uses no tensor cores: its sizes do not fit them",
                   "make them multiples of 16, and give each warp as many rows or columns");
    } else if (!dot_.instruction->uses_tensor_cores()) {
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
  bool is_tf32_, has_vectors_, is_alone_;
  Dot dot_;
  Layout layout_;
  int cost_ = 0;
};

/// Each is widened once, right where it is made, and so outside the loops that only use it.
void widen_quarters(Grid& grid) {
  const auto for_narrow_factors = [&](Op& op, const auto& visit) {
    for (std::size_t side = 0; op.code == Opcode::dot && side < 2; ++side) {
      if (!grid.dot_of(op).instruction->factors.contains(grid.kernel.dtype(op.operands[side])))
        visit(op.operands[side]);
    }
  };
  std::set<Value> narrow;
  walk(grid.program(),
       [&](Op& op) { for_narrow_factors(op, [&](Value tile) { narrow.insert(tile); }); });
  const auto widened = [&](Value tile, Builder& builder) {
    const Value wide = builder.cast(tile, DType::f16);
    grid.kernel.values[wide].storage = grid.storage(tile);
    return wide;
  };
  Replacements made;
  for_each_block(grid.program(), [&](Block& block) {
    for (Op& op : std::exchange(block.ops, {})) {
      Builder builder(grid.kernel, block.ops, op.location);
      for_narrow_factors(op, [&](Value& tile) {
        tile = made.contains(tile) ? made[tile] : widened(tile, builder);
      });
      const std::vector<Value> results = op.results;
      block.ops.push_back(std::move(op));
      for (const Value tile : results) {
        if (narrow.contains(tile)) made[tile] = widened(tile, builder);
      }
    }
  });
}

}  // namespace

Grid select_instructions(Grid grid) {
  const Definitions definitions = definitions_in(grid.kernel, grid.kernel.body);
  const int asked = grid.schedule.warps;
  grid.roles = {{"consumers", (asked > 0 ? asked : choose_warps(grid, definitions)) * grid.blocks}};
  const Addressing addressing(grid);
  for (Value value = 0; value < grid.kernel.values.size(); ++value) {
    if (!addressing.is_formula(value)) grid.kernel.values[value].storage = Storage::registers;
  }
  walk(grid.program(), [&](Op& op) {
    if (op.code == Opcode::dot) DotSelector(grid, definitions, op).select();
  });
  widen_quarters(grid);
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
