#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <utility>

#include "codegen/cuda/schedule/addressing.hpp"
#include "codegen/cuda/schedule/iterations.hpp"
#include "codegen/cuda/schedule/load_remarks.hpp"
#include "codegen/cuda/schedule/passes.hpp"
#include "codegen/cuda/schedule/share_scalars.hpp"
#include "ir/passes/passes.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {
namespace {

using Fill = Buffer::Fill;

/// A single row is released last, and takes next to no room.
constexpr int slots_of_rows = 4;
constexpr int room_for_barriers = 1024;

/// How a tile is used.
struct Demand {
  /// By a dot as it is, by a dot after some arithmetic, and by anything but a dot.
  bool is_factor = false, feeds_dot = false, is_computed_on = false;
  /// By a dot, if only through a branch, such as the one around a mask.
  bool reaches_dot = false;
  /// By a dot whose depth is padded.
  bool needs_zeros = false;
  /// The loop that holds a dot which it feeds, if any.
  const Op* loop = nullptr;
};

std::vector<Demand> find_demands(const Grid& grid) {
  std::vector<const Op*> ops;
  std::map<const Op*, const Op*> loops;
  walk(grid.program(), [&](const Op& op) {
    ops.push_back(&op);
    if (op.code == Opcode::loop) walk(op.blocks[0], [&](const Op& inner) { loops[&inner] = &op; });
  });
  std::vector<Demand> demands(grid.kernel.values.size());
  for (const Op* op : std::views::reverse(ops)) {
    for (const Block& block : op->blocks) {
      for (std::size_t i = 0; i < block.yields.size(); ++i) {
        Demand& demand = demands[block.yields[i]];
        demand.is_computed_on = true;
        demand.reaches_dot |= op->code == Opcode::branch && demands[op->results[i]].reaches_dot;
      }
    }
    const bool passes_on = is_pointwise(op->code) || op->code == Opcode::transpose;
    const Demand later = passes_on ? demands[op->result()] : Demand{};
    for (std::size_t i = 0; i < op->operands.size(); ++i) {
      Demand& demand = demands[op->operands[i]];
      const bool is_multiplied = op->code == Opcode::dot && i < 2;
      const bool is_factor = is_multiplied && !grid.dot_of(*op).must_transpose(i);
      (is_factor ? demand.is_factor : demand.is_computed_on) = true;
      demand.feeds_dot |= is_multiplied || later.feeds_dot;
      demand.reaches_dot |= is_multiplied || later.reaches_dot;
      if (is_multiplied || later.feeds_dot) demand.loop = is_multiplied ? loops[op] : later.loop;
      if (is_factor)
        demand.needs_zeros |= grid.dot_of(*op).depth % grid.dot_of(*op).instruction->depth != 0;
    }
  }
  return demands;
}

class LoadStager {
 public:
  explicit LoadStager(Grid& grid) : grid_(grid), addressing_(grid), demands_(find_demands(grid)) {}

  void stage_factors() {
    const auto is_async_dot = [&](const Op& op) { return grid_.is_async_dot(op); };
    const Op& whole = grid_.kernel.body.ops.back();
    bool can_copy = false;
    visit_reads(whole, nullptr, [&](const Op& read, const Op* loop, const Block&) {
      can_copy |=
          is_candidate(read, loop) && (vector_bytes(read) > 0 || read.pattern.row_axis >= 0);
    });
    if (can_copy && grid_.features.has_tma && contains(whole, is_async_dot))
      grid_.roles.push_back({"loader", 1});
    visit_reads(whole, nullptr, [&](const Op& read, const Op* loop, const Block& block) {
      if (is_candidate(read, loop) && !is_reread(read, block)) plan_copy(read, loop, block);
      if (!plans_.contains(read.result())) remark_on_direct_read(read);
    });
    walk(grid_.program(), [&](const Op& op) {
      if (op.code == Opcode::write) remark_on_vectors(grid_, op, false);
    });
    add_copies();
  }

  /// Every warp needs all of a row, and would have to hold it from long before its use.
  void stage_rows() {
    const Op& whole = grid_.kernel.body.ops.back();
    visit_reads(whole, nullptr, [&](const Op& read, const Op* loop, const Block& block) {
      const auto [rows, columns] = grid_.kernel.shape(read.result());
      if (loop == nullptr || rows > 1 || columns % 32 != 0 || columns > 256 ||
          read.pattern.equal_columns > 1 || vector_bytes(read) == 0 ||
          grid_.storage(read.result()) != Storage::registers ||
          !addressing_.is_addressable(read.result()) ||
          std::ranges::count(block.ops, Opcode::copy, &Op::code) == 0) {
        return;
      }
      if (const Op* twin = staged_twin_of(read, block)) {
        twins_[read.result()] = twin->result();
        return;
      }
      Buffer buffer = buffer_for(read);
      buffer.depth = slots_of_rows;
      plans_[read.result()] = grid_.add(buffer);
    });
    add_copies();
  }

  /// A tile like a sum that is read after the sum's loop, as a residual is, would leave the tensor
  /// cores idle while it came in small pieces. It takes what room the loop's stages leave.
  void stage_late_tiles() {
    const auto is_async_dot = [&](const Op& op) { return grid_.is_async_dot(op); };
    std::vector<Shape> sums;
    for (const Op& op : grid_.program().ops) {
      if (op.code == Opcode::loop && contains(op, is_async_dot)) {
        for (const Value result : op.results) sums.push_back(grid_.kernel.shape(result));
      }
      if (op.code != Opcode::read) continue;
      const Value tile = op.result();
      const Buffer plain{.shape = grid_.kernel.shape(tile), .dtype = grid_.kernel.dtype(tile)};
      if (plain.shape.is_matrix() && std::ranges::count(sums, plain.shape) > 0 &&
          op.pattern.equal_rows == 1 && op.pattern.equal_columns == 1 && vector_bytes(op) == 16 &&
          grid_.storage(tile) == Storage::registers && !demands_[tile].reaches_dot &&
          addressing_.is_addressable(tile) && !why_no_tma(op, plain) &&
          grid_.lasting_bytes() + plain.bytes() + room_for_barriers <= grid_.most_shared_bytes) {
        plans_[tile] = grid_.add(buffer_for(op));
      }
    }
    add_copies();
  }

 private:
  template <typename Visitor>
  void visit_reads(const Op& owner, const Op* loop, const Visitor& visit) const {
    for (const Block& block : owner.blocks) {
      for (const Op& op : block.ops) {
        visit_reads(op, op.code == Opcode::loop ? &op : loop, visit);
        if (op.code != Opcode::read || !grid_.kernel.shape(op.result()).is_tile()) continue;
        // A tile that lasts for a whole inner loop comes too seldom to be fetched far ahead.
        const Op* user = demands_[op.result()].loop;
        visit(op, user != nullptr && user != loop ? nullptr : loop, block);
      }
    }
  }

  /// The bytes that one cp.async can take, or 0.
  [[nodiscard]] int vector_bytes(const Op& read) const {
    const int bytes =
        read.pattern.vector * static_cast<int>(size_of(grid_.kernel.dtype(read.result())));
    return bytes >= 4 ? bytes : 0;
  }

  [[nodiscard]] bool is_candidate(const Op& read, const Op* loop) const {
    const Demand& demand = demands_[read.result()];
    if (!addressing_.is_addressable(read.result())) return false;
    if (!demand.is_computed_on) return true;
    const bool is_matrix = grid_.kernel.shape(read.result()).is_matrix();
    return (is_matrix && grid_.has_producer() ? demand.reaches_dot : demand.feeds_dot) &&
           loop != nullptr && grid_.budget.stages_all_loads && read.pattern.vector > 1;
  }

  [[nodiscard]] const Op* staged_twin_of(const Op& read, const Block& block) const {
    const auto twin = std::ranges::find_if(block.ops, [&](const Op& other) {
      return other.code == Opcode::read && other.operands == read.operands &&
             plans_.contains(other.result());
    });
    return twin != block.ops.end() ? &*twin : nullptr;
  }

  /// An author reads a tile again so that a rare path costs the usual one nothing.
  [[nodiscard]] bool is_reread(const Op& read, const Block& block) const {
    const Op* twin = staged_twin_of(read, block);
    return twin != nullptr && !demands_[read.result()].is_factor &&
           !demands_[twin->result()].is_factor;
  }

  /// Whether the threads that compute also copy it, from boxes that they look up.
  [[nodiscard]] bool gathers_boxes(const Op& read, const Buffer& buffer) const {
    const auto is_addressable = [&](Value value) { return addressing_.is_addressable(value); };
    return buffer.filler == consumers && buffer.fill == Fill::vectors &&
           read.pattern.row_axis >= 0 && read.pattern.equal_rows == 1 &&
           read.pattern.box_rows < buffer.shape.rows &&
           std::ranges::all_of(ir::TileAccess(read).corner(), is_addressable);
  }

  [[nodiscard]] std::optional<std::string> why_no_tma(const Op& read, const Buffer& buffer) const {
    const ir::AccessPattern& pattern = read.pattern;
    if (pattern.row_axis < 0 ||
        pattern.box_rows * pattern.equal_rows > buffer.shape.rows * repeats(read))
      return "its rows do not go along one axis, one step at a time";
    const ir::TileAccess access(read);
    const auto is_addressable = [&](Value value) { return addressing_.is_addressable(value); };
    const int boxes = buffer.shape.rows / pattern.box_rows;
    if (pattern.equal_rows != repeats(read) ||
        (boxes > 1 && (pattern.box_rows % 8 != 0 || boxes > 32)) ||
        !std::ranges::all_of(access.corner(), is_addressable)) {
      return "its rows are gathered in groups of fewer than 8";
    }
    if (access.corner().size() > 5) return "it has more than 5 axes";
    if (buffer.shape.rows > 256) return "the tile has more than 256 rows";
    if (buffer.pads_with_zeros)
      return fmt::format("the depth of its 'dot' is no multiple of {}", 32 / size_of(buffer.dtype));
    return std::nullopt;
  }

  /// How many rows of the tile each row in shared memory stands for.
  [[nodiscard]] int repeats(const Op& read) const {
    const bool is_unmasked =
        read.pattern.row_axis >= 0 && !grid_.kernel.shape(ir::TileAccess(read).where()).is_tile();
    return is_unmasked && !demands_[read.result()].is_factor ? read.pattern.equal_rows : 1;
  }

  [[nodiscard]] Buffer buffer_for(const Op& read) {
    const Value tile = read.result();
    const auto [rows, columns] = grid_.kernel.shape(tile);
    Buffer buffer{.name = grid_.kernel.parameters[read.parameter].name,
                  .shape = {rows / repeats(read), columns},
                  .dtype = grid_.kernel.dtype(tile),
                  .fill = vector_bytes(read) > 0 ? Fill::vectors : Fill::elements,
                  .vector_bytes = vector_bytes(read),
                  .pads_with_zeros = demands_[tile].needs_zeros};
    if (!grid_.has_producer()) return buffer;
    buffer.sync = Buffer::Sync::ring;
    buffer.filler = loader;
    if (rows == 1) return buffer;
    const std::optional<std::string> obstacle = why_no_tma(read, buffer);
    if (!obstacle) {
      buffer.fill = Fill::tma;
      return buffer;
    }
    if (read.pattern.vector > 1) {
      grid_.remark(
          read.location,
          fmt::format("'{}' is copied by cp.async and not by TMA: {}", buffer.name, *obstacle),
          grid_.kernel.parameters[read.parameter].rank() == 1
              ? "declare it with two axes, and index each"
              : "it is still fetched ahead, by three more warps");
    }
    if (grid_.roles.size() == gatherers) grid_.roles.push_back({"gatherers", 3});
    buffer.filler = gatherers;
    return buffer;
  }

  void plan_copy(const Op& read, const Op* loop, const Block& block) {
    bool is_ahead = loop != nullptr;
    if (is_ahead && !grid_.has_producer()) {
      is_ahead = &block == loop->blocks.data() &&
                 !bound_to_iteration(grid_, addressing_, *loop).contains(read.result());
      if (!is_ahead && demands_[read.result()].is_computed_on) return;
      if (!is_ahead) {
        grid_.remark(read.location,
                     fmt::format("'{}' is not fetched ahead: the load stands under an 'if', or its "
                                 "position depends on an earlier iteration",
                                 grid_.kernel.parameters[read.parameter].name),
                     "narrow the loop's bounds, and work positions out from its index");
      }
    }
    Buffer buffer = buffer_for(read);
    if (is_ahead) {
      buffer.depth = grid_.budget.stages;
      if (grid_.has_producer() && buffer.shape.rows == 1)
        buffer.depth = std::max(buffer.depth, slots_of_rows);
    } else if (grid_.is_persistent()) {
      buffer.depth = grid_.budget.slots_outside_loops;
    }
    if (buffer.fill != Fill::tma) remark_on_vectors(grid_, read, true);
    plans_[read.result()] = grid_.add(buffer);
  }

  void remark_on_direct_read(const Op& read) {
    const Demand& demand = demands_[read.result()];
    remark_on_vectors(grid_, read, demand.feeds_dot);
    if (!demand.is_factor || addressing_.is_addressable(read.result())) return;
    grid_.remark(
        read.location,
        fmt::format("'{}' reaches its 'dot' through registers, and is not fetched ahead: {}",
                    grid_.kernel.parameters[read.parameter].name,
                    addressing_.is_written(read.parameter)
                        ? "this grid also writes it"
                        : "its indices are computed from other tiles"));
  }

  void add_copies() {
    Replacements slots;
    rewrite(grid_.kernel, grid_.program(), [&](Op& op, Builder& builder) {
      for (std::size_t side = 0; op.code == Opcode::dot && side < 2; ++side) {
        if (slots.contains(op.operands[side]) && !grid_.dot_of(op).must_transpose(side))
          op.operands[side] = slots[op.operands[side]];
      }
      if (op.code != Opcode::read) return false;
      if (const auto twin = twins_.find(op.result()); twin != twins_.end()) {
        Op& load = builder.add(Opcode::load_shared, {slots.at(twin->second)});
        load.results = op.results;
        load.attributes.number = 1;
        return true;
      }
      if (!plans_.contains(op.result())) return false;
      const Value tile = op.result();
      const int buffer = plans_.at(tile);
      const int repeated = repeats(op);
      if (grid_.buffers[buffer].fill != Fill::tma && !gathers_boxes(op, grid_.buffers[buffer])) {
        op.operands.resize(4);
        op.pattern.row_axis = -1;
      }
      op.pattern.equal_rows = repeated;
      Replacements made;
      for (Value& operand : op.operands)
        operand = addressing_.rematerialize(operand, builder, made);
      op.operands.push_back(slots[tile] = acquire_slot(grid_, builder, buffer));
      op.results.clear();
      op.code = Opcode::copy;
      builder.add(op.code) = std::move(op);
      Op& load = builder.add(Opcode::load_shared, {slots[tile]});
      load.results = {tile};
      load.attributes.number = repeated;
      return true;
    });
  }

  Grid& grid_;
  Addressing addressing_;
  std::vector<Demand> demands_;
  /// The buffer of each read that gets one.
  std::map<Value, int> plans_;
  /// Reads that repeat an earlier one, and share its slot.
  Replacements twins_;
};

/// Where each element of a right factor meets only one warp, that warp can widen 8-bit floats on
/// their way from the slot to mma.sync.
Grid widen_in_dots(Grid grid) {
  const std::vector<const Op*> definitions = definitions_in(grid.kernel, grid.kernel.body);
  walk(grid.program(), [&](Op& op) {
    if (op.code != Opcode::dot || grid.is_async_dot(op)) return;
    const Dot& dot = grid.dot_of(op);
    const Op* cast = definitions[op.operands[1]];
    if (dot.instruction->uses_tensor_cores() && grid.layouts[dot.layout].warps_down() == 1 &&
        cast != nullptr && cast->code == Opcode::cast &&
        grid.kernel.dtype(cast->result()) == DType::f16 &&
        ir::is_quarter(grid.kernel.dtype(cast->operands[0]))) {
      op.operands[1] = cast->operands[0];
    }
  });
  return without_dead_code(std::move(grid));
}

}  // namespace

Grid stage_loads(Grid grid) {
  grid = widen_in_dots(std::move(grid));
  LoadStager(grid).stage_factors();
  grid = without_dead_code(std::move(grid));
  if (!grid.has_producer()) return grid;
  grid = share_scalars(std::move(grid));
  grid.kernel = ir::sink_into_branches(std::move(grid.kernel), true);
  if (grid.budget.stages_all_loads) LoadStager(grid).stage_rows();
  // Like a store by TMA, this is the first thing to give up for room.
  if (grid.budget.stores_by_tma) LoadStager(grid).stage_late_tiles();
  return share_scalars(without_dead_code(std::move(grid)));
}

}  // namespace kiln::codegen::cuda
