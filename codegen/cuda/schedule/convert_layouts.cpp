#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {
namespace {

class LayoutConverter {
 public:
  explicit LayoutConverter(Grid& grid) : grid_(grid), kernel_(grid.kernel) {}

  void convert(Block& block, std::span<const Value> targets) {
    // Registers are scarce, so what one block has converted another does not keep.
    auto outer = std::exchange(made_, {});
    for (Op& op : std::exchange(block.ops, {})) {
      Builder builder(kernel_, block.ops, op.location);
      if (op.code == Opcode::loop) prepare_loop(op, builder);
      for (Block& inner : op.blocks) convert(inner, op.results);
      if (op.code == Opcode::transpose) {
        transpose(op, builder);
        continue;
      }
      if (op.blocks.empty()) convert_operands(op, builder);
      if (is_reduction(op.code)) {
        split_reduction(std::move(op), builder);
      } else if (op.is_atomic && !op.results.empty() && has_copies(op)) {
        hand_out_old_values(std::move(op), builder);
      } else {
        block.ops.push_back(std::move(op));
      }
    }
    Builder builder(kernel_, block.ops,
                    block.ops.empty() ? grid_.location : block.ops.back().location);
    for (std::size_t i = 0; i < block.yields.size(); ++i)
      pass_on(block.yields[i], targets[i], builder);
    made_ = std::move(outer);
  }

 private:
  [[nodiscard]] int home(Value value) const { return kernel_.values[value].home; }

  void pass_on(Value& value, Value target, Builder& builder) {
    if (!grid_.is_in_registers(target)) return;
    value = in_layout(value, home(target), builder);
    if (grid_.is_in_registers(value)) return;
    value = add_tile(grid_, builder, {Opcode::convert, {value}}, target, Storage::registers,
                     home(target))
                .result();
  }

  void prepare_loop(Op& op, Builder& builder) {
    if (grid_.budget.stages_all_loads) share_outer_factors(op, builder);
    const LoopView loop{op};
    for (std::size_t i = 0; i < loop.variables(); ++i)
      pass_on(loop.initial(i), op.results[i], builder);
  }

  void share_outer_factors(Op& loop, Builder& builder) {
    constexpr std::size_t most_bytes = 128;
    const std::vector<Value> outer = captures_of(loop);
    std::vector<std::pair<Op*, std::size_t>> uses;
    std::set<Value> tiles;
    std::size_t bytes = 0;
    walk(loop.blocks[0], [&](Op& op) {
      for (std::size_t side = 0; op.code == Opcode::dot && side < 2; ++side) {
        const Value tile = op.operands[side];
        if (!grid_.is_in_registers(tile) || std::ranges::count(outer, tile) == 0) continue;
        uses.emplace_back(&op, side);
        if (tiles.insert(tile).second) bytes += grid_.slots(tile) * size_of(kernel_.dtype(tile));
      }
    });
    if (bytes <= most_bytes) return;
    for (const auto& [op, side] : uses) op->operands[side] = shared_factor(*op, side, builder);
  }

  void convert_operands(Op& op, Builder& builder) {
    if (op.attributes.layout < 0) return;
    // The rest of an access's operands serve only TMA.
    const bool is_access = op.code == Opcode::read || op.code == Opcode::write;
    for (std::size_t i = 0; i < op.operands.size(); ++i) {
      if (op.code == Opcode::dot && i < 2) {
        op.operands[i] = factor(op, i, builder);
      } else if (op.code == Opcode::gather && i == 0) {
        op.attributes.flag = spills_transposed(op.operands[0]);
        op.operands[0] = in_shared_memory(op.operands[0], op.attributes.flag, builder);
      } else if (!is_access || i < 3 || (op.code == Opcode::write && i + 1 == op.operands.size())) {
        op.operands[i] = in_layout(op.operands[i], op.attributes.layout, builder);
      }
    }
  }

  Value in_layout(Value value, int layout, Builder& builder) {
    if (!grid_.is_in_registers(value) || home(value) == layout) return value;
    Value& made = made_.try_emplace({value, Storage::registers, layout}, no_value).first->second;
    if (made != no_value) return made;
    if (kernel_.shape(value).is_matrix()) {
      grid_.remark(builder.location(),
                   fmt::format("{} changes its layout here, through shared memory",
                               quoted_name(grid_, value, "a tile")),
                   "tiles that meet should come from dots of one shape");
    }
    const auto [slot, is_transposed] = spill(value, builder);
    return made = add_tile(grid_, builder,
                           {.code = Opcode::load_shared,
                            .operands = {slot},
                            .attributes = {.number = 1, .flag = is_transposed}},
                           value, Storage::registers, layout)
                      .result();
  }

  void transpose(const Op& op, Builder& builder) {
    const auto [slot, is_transposed] = spill(op.operands[0], builder);
    // Neighbouring threads then read rows that lie a vector apart.
    const Layout& layout = grid_.layouts[op.attributes.layout];
    Buffer& buffer = grid_.buffer_of(slot);
    if (!layout.is_mma() && !is_transposed && !grid_.is_in_mma_layout(op.operands[0]))
      buffer.swizzle_rows = layout.vector;
    Op& load = builder.add(Opcode::load_shared, {slot});
    load.results = op.results;
    load.attributes = {.layout = op.attributes.layout, .number = 1, .flag = !is_transposed};
  }

  /// Whether several threads hold one element of the result.
  [[nodiscard]] bool has_copies(const Op& op) const {
    const Layout& layout = grid_.layouts[op.attributes.layout];
    const Shape shape = kernel_.shape(op.result());
    const Shape covered = layout.orient(layout.padded({}));
    return layout.threads < 32 * grid_.warps() || (shape.rows == 1 && covered.rows > 1) ||
           (shape.columns == 1 && covered.columns > 1);
  }

  /// One of those threads makes the update, and the others learn from it what it found.
  void hand_out_old_values(Op write, Builder& builder) {
    const Value result = write.result();
    const Value own = write.results[0] = kernel_.new_value_like(result);
    const int layout = write.attributes.layout;
    builder.add(write.code) = std::move(write);
    const auto [slot, is_transposed] = spill(own, spills_transposed(own), layout, builder);
    Op& load = builder.add(Opcode::load_shared, {slot});
    load.results = {result};
    load.attributes = {.layout = layout, .number = 1, .flag = is_transposed};
  }

  /// A tile is stored as it lies in registers, and a column as a row.
  [[nodiscard]] bool spills_transposed(Value value) const {
    const Shape shape = kernel_.shape(value);
    if (!shape.is_matrix()) return shape.rows > 1;
    return grid_.is_in_registers(value) && grid_.layout_of(value).is_transposed;
  }

  /// Stores a tile to a new buffer. Gives the slot, and whether that holds the transpose.
  std::pair<Value, bool> spill(Value value, Builder& builder) {
    return spill(value, spills_transposed(value), layout_to_store(value), builder);
  }

  int layout_to_store(Value value) {
    return grid_.is_in_registers(value)
               ? home(value)
               : grid_.add(blocked_layout(32 * grid_.warps(), kernel_.shape(value), 4));
  }

  std::pair<Value, bool> spill(Value value, bool is_transposed, int layout, Builder& builder) {
    const Shape shape = kernel_.shape(value);
    const Layout own = grid_.layouts[layout];
    const Shape stored = is_transposed ? shape.transposed() : shape;
    const std::string& name = kernel_.values[value].name;
    const int buffer = grid_.add(Buffer{
        .name = name.empty() ? "tile" : name, .shape = stored, .dtype = kernel_.dtype(value)});
    if (ir::is_half(kernel_.dtype(value)) && stores_pairs(own, stored))
      value = packed(value, layout, builder);
    const Value slot = acquire_slot(grid_, builder, buffer);
    builder.add(Opcode::store_shared, {value, slot}).attributes = {.layout = layout,
                                                                   .flag = is_transposed};
    return {slot, is_transposed};
  }

  /// Whether each warp has whole blocks of 16 x 16, which lie alike in each panel.
  [[nodiscard]] bool stores_pairs(const Layout& layout, Shape shape) const {
    const int share = layout.warp_columns(shape);
    return layout.is_mma() && layout.threads == 32 * grid_.warps() &&
           layout.padded(shape) == shape && share % 16 == 0 &&
           (layout.across == 1 || share % 64 == 0 || 64 % share == 0);
  }

  Value packed(Value value, int layout, Builder& builder) {
    if (grid_.storage(value) == Storage::packed) return value;
    Value& made = made_.try_emplace({value, Storage::packed, layout}, no_value).first->second;
    if (made == no_value)
      made = add_tile(grid_, builder, {Opcode::convert, {value}}, value, Storage::packed, layout)
                 .result();
    return made;
  }

  Value in_shared_memory(Value tile, bool is_transposed, Builder& builder) {
    const std::tuple key{tile, Storage::shared, is_transposed ? 1 : 0};
    if (!made_.contains(key))
      made_[key] = spill(tile, is_transposed, layout_to_store(tile), builder).first;
    return made_.at(key);
  }

  Value shared_factor(const Op& op, std::size_t side, Builder& builder) {
    Dot& dot = grid_.dots[op.attributes.number];
    const Value tile = op.operands[side];
    const bool is_transposed =
        dot.instruction->transposes ? spills_transposed(tile) : dot.must_transpose(side);
    dot.is_transposed[side] ^= is_transposed;
    return in_shared_memory(tile, is_transposed, builder);
  }

  Value factor(const Op& op, std::size_t side, Builder& builder) {
    const Dot& dot = grid_.dot_of(op);
    Value tile = op.operands[side];
    if (grid_.storage(tile) != Storage::shared) {
      const std::optional<Layout> left = left_layout(grid_, dot);
      if (side == 0 && left && (!grid_.is_in_registers(tile) || grid_.layout_of(tile) == *left))
        return packed(tile, grid_.add(*left), builder);
      tile = shared_factor(op, side, builder);
    }
    make_room(grid_.buffer_of(tile), dot, side);
    return tile;
  }

  /// Tensor cores read whole instructions' worth.
  void make_room(Buffer& buffer, const Dot& dot, std::size_t side) const {
    if (!dot.instruction->uses_tensor_cores()) return;
    const Shape result = grid_.layouts[dot.layout].padded(dot.shape);
    const int depth = round_up(dot.depth, dot.instruction->depth);
    const Shape read = side == 0
                           ? Shape{result.rows, depth}
                           : Shape{depth, round_up(result.columns, dot.instruction->share_step)};
    buffer.padded = buffer.padded | (dot.is_transposed[side] ? read.transposed() : read);
    buffer.pads_with_zeros |= depth != dot.depth;
    buffer.is_read_asynchronously |= dot.instruction->is_async;
  }

  void split_reduction(Op op, Builder& builder) {
    const Value result = op.result();
    const Opcode reduction = op.code;
    const Value partial = op.results[0] = kernel_.new_value_like(result);
    kernel_.values[partial].name += kernel_.values[partial].name.empty() ? "part" : "_part";
    ir::Attributes attributes = op.attributes;
    builder.add(op.code) = std::move(op);
    const Layout& layout = grid_.layouts[attributes.layout];
    if (const Layout::Group group = layout.group_for(reduction); group.warps > 1) {
      const int lanes = 32 / (group.high_lane / group.low_lane);
      attributes.buffer = grid_.add(Buffer{
          .name = "partials",
          .shape = {layout.slots(layout.orient(kernel_.shape(result))), grid_.warps() * lanes},
          .dtype = kernel_.dtype(result),
          .fill = Buffer::Fill::words});
    }
    Op& combine = builder.add(Opcode::combine, {partial});
    combine.results = {result};
    combine.combiners = {reduction};
    combine.attributes = attributes;
  }

  Grid& grid_;
  ir::Kernel& kernel_;
  /// The copies that this block has made, by their storage, and their layout or orientation.
  std::map<std::tuple<Value, Storage, int>, Value> made_;
};

/// A left factor that only inner loops use is loaded from its slot once, which frees the slot.
void keep_left_in_registers(Grid& grid, Block& block) {
  for (std::size_t i = 0; i < block.ops.size(); ++i) {
    if (block.ops[i].code != Opcode::copy) continue;
    const Value slot = block.ops[i].operands.back();
    std::vector<Op*> dots;
    std::optional<Layout> layout;
    std::size_t first_user = 0;
    bool fits = ir::is_half(grid.kernel.dtype(slot));
    for (std::size_t j = block.ops.size(); j-- > i + 1;) {
      if (!uses(block.ops[j], slot)) continue;
      first_user = j;
      fits &= block.ops[j].code == Opcode::loop;
      if (!fits) break;
      walk(block.ops[j].blocks[0], [&](Op& op) {
        if (!op.blocks.empty() || !uses(op, slot)) return;
        const std::optional<Layout> own =
            op.code == Opcode::dot ? left_layout(grid, grid.dot_of(op)) : std::nullopt;
        fits &=
            own && !own->is_transposed && op.operands[1] != slot && layout.value_or(*own) == *own;
        layout = own;
        dots.push_back(&op);
      });
    }
    if (!fits || !layout) continue;
    std::vector<Op> added;
    Builder builder(grid.kernel, added, block.ops[i].location);
    const Op load{.code = Opcode::load_shared, .operands = {slot}, .attributes = {.number = 1}};
    const Value pairs =
        add_tile(grid, builder, load, slot, Storage::packed, grid.add(*layout)).result();
    for (Op* dot : dots) dot->operands[0] = pairs;
    block.ops.insert(block.ops.begin() + static_cast<std::ptrdiff_t>(first_user), added[0]);
  }
}

void check_registers(const Grid& grid) {
  // Twice the registers that a thread has. Beyond this NVRTC takes minutes to spill them.
  constexpr int most_slots = 512;
  walk(grid.program(), [&](const Op& op) {
    if (op.attributes.layout < 0) return;
    const Layout& layout = grid.layouts[op.attributes.layout];
    const Shape shape = grid.extent_of(op);
    const int slots = layout.slots(layout.orient(shape));
    if (slots <= most_slots) return;
    ir::fail(op.location,
             fmt::format("a tile of {} x {} needs {} registers in each of {} threads", shape.rows,
                         shape.columns, slots, layout.threads),
             "make the tile smaller, or raise 'warps' in the schedule");
  });
}

}  // namespace

Grid convert_layouts(Grid grid) {
  check_registers(grid);
  LayoutConverter(grid).convert(grid.program(), {});
  if (grid.schedule.left_in_registers && grid.has_producer())
    for_each_block(grid.program(), [&](Block& block) { keep_left_in_registers(grid, block); });
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
