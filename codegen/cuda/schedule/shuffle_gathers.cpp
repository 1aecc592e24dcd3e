#include <algorithm>
#include <optional>
#include <unordered_map>
#include <utility>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"
#include "ir/evaluate.hpp"
#include "ir/passes/definitions.hpp"

namespace kiln::codegen::cuda {
namespace {

/// Works out the tiles that follow from constants and positions alone.
class KnownTiles {
 public:
  explicit KnownTiles(const Grid& grid) : grid_(grid), definitions_(grid.kernel) {}

  void note(const Op& op) { definitions_.note(op); }
  void forget_elements() { tiles_.clear(); }

  bool is_known(Value value, int depth = 0) {
    constexpr int deepest = 96;
    if (const auto found = tiles_.find(value); found != tiles_.end()) return !found->second.empty();
    const ir::Definitions::Definition& made = definitions_[value];
    const bool is_formula =
        is_arithmetic(made.code) || is_tile_index(made.code) || made.code == Opcode::broadcast;
    const auto is_part_known = [&](Value part) { return is_known(part, depth + 1); };
    const bool is_known = is_formula && depth < deepest && !is_approximate(made.code) &&
                          grid_.storage(value) == Storage::rematerialized &&
                          std::ranges::all_of(made.operands, is_part_known);
    std::vector<std::uint64_t>& elements = tiles_[value];
    const Shape shape = grid_.kernel.shape(value);
    for (int i = 0; is_known && i < shape.size(); ++i)
      elements.push_back(compute(value, i / shape.columns, i % shape.columns));
    return is_known;
  }

  [[nodiscard]] std::uint64_t at(Value value, int row, int column) const {
    const auto [rows, columns] = grid_.kernel.shape(value);
    return tiles_.at(value)[(rows > 1 ? row * columns : 0) + (columns > 1 ? column : 0)];
  }

 private:
  [[nodiscard]] std::uint64_t compute(Value value, int row, int column) const {
    const ir::Definitions::Definition& made = definitions_[value];
    const std::vector<Value>& in = made.operands;
    if (made.code == Opcode::constant) return made.literal.bits;
    if (is_tile_index(made.code)) return row + column;
    if (made.code == Opcode::broadcast) return at(in[0], row, column);
    return ir::evaluator(made.code, grid_.kernel.dtype(in.back()), grid_.kernel.dtype(value))(
        at(in.front(), row, column), at(in[in.size() / 2], row, column),
        at(in.back(), row, column));
  }

  const Grid& grid_;
  ir::Definitions definitions_;
  /// Empty for one that is not known.
  std::unordered_map<Value, std::vector<std::uint64_t>> tiles_;
};

class ShufflePlanner {
 public:
  ShufflePlanner(Grid& grid, KnownTiles& known, Op& op)
      : grid_(grid),
        known_(known),
        op_(op),
        layout_(grid.layouts[op.attributes.layout]),
        source_(layout_.orient(grid.kernel.shape(op.operands[0]))),
        result_(layout_.orient(grid.kernel.shape(op.result()))),
        row_(op.operands[layout_.is_transposed ? 2 : 1]),
        column_(op.operands[layout_.is_transposed ? 1 : 2]),
        b_(grid.kernel, ops_, op.location) {}

  void run(Builder& builder) {
    // Beyond this, convert_layouts refuses the tile.
    constexpr int most_slots = 512;
    Value tile = op_.operands[0];
    const int number = op_.attributes.layout;
    const bool is_elsewhere = grid_.is_in_registers(tile) && grid_.layout_of(tile) != layout_;
    if (is_elsewhere || !source_.is_tile() ||
        std::max(layout_.slots(source_), layout_.slots(result_)) > most_slots ||
        !known_.is_known(row_) || !known_.is_known(column_)) {
      return;
    }
    locate();
    for (const Op& op : ops_) known_.note(op);
    std::optional<Shuffle> shuffle = plan();
    if (!shuffle) return;
    for (Op& op : ops_) builder.add(op.code) = std::move(op);
    if (!grid_.is_in_registers(tile))
      tile = add_tile(grid_, builder, {Opcode::convert, {tile}}, tile, Storage::registers, number)
                 .result();
    op_.code = Opcode::shuffle;
    op_.operands = {tile, lane_, slot_};
    op_.attributes.number = static_cast<int>(grid_.shuffles.size());
    grid_.shuffles.push_back(*std::move(shuffle));
  }

 private:
  Value by(Opcode code, Value value, int constant) {
    return b_.apply(code, {value, b_.integer(constant, grid_.kernel.dtype(value))});
  }
  Value over(Value value, int divisor) { return by(Opcode::divide, value, divisor); }
  Value modulo(Value value, int divisor) { return by(Opcode::remainder, value, divisor); }
  Value digits(Value high, int base, Value low) {
    return b_.apply(Opcode::add, {by(Opcode::multiply, high, base), low});
  }

  /// Inverts Layout::row and Layout::column within a warp.
  void locate() {
    const auto is_below = [&](Value index, int size) {
      const DType wide = size_of(grid_.kernel.dtype(index)) == 8 ? DType::u64 : DType::u32;
      return by(Opcode::less, b_.cast(index, wide), size);
    };
    const Value row = b_.cast(row_, DType::u32);
    Value column = b_.cast(column_, DType::u32);
    Value row_slot = over(row, layout_.row_period());
    Value column_slot = no_value;
    if (layout_.is_mma()) {
      column = modulo(column, layout_.warp_columns(source_));
      lane_ = digits(modulo(row, 8), 4, modulo(over(column, 2), 4));
      row_slot = digits(row_slot, 2, modulo(over(row, 8), 2));
      column_slot = digits(over(column, 8), 2, modulo(column, 2));
    } else {
      const Value vectors = over(column, layout_.vector);
      lane_ = modulo(digits(modulo(row, layout_.row_period()), layout_.across,
                            modulo(vectors, layout_.across)),
                     32);
      const Value own =
          layout_.run > 0 ? modulo(over(vectors, 32), layout_.run) : over(vectors, layout_.across);
      column_slot = digits(own, layout_.vector, modulo(column, layout_.vector));
    }
    lane_ = b_.cast(lane_, DType::i32);
    slot_ = b_.cast(digits(row_slot, layout_.column_slots(source_), column_slot), DType::i32);
    const Value is_inside = b_.apply(
        Opcode::logical_and, {is_below(row_, source_.rows), is_below(column_, source_.columns)});
    slot_ = b_.apply(Opcode::select, {is_inside, slot_, b_.integer(-1, DType::i32)});
  }

  /// The element in a thread's slot, as the layout sees the tile.
  [[nodiscard]] std::pair<int, int> element(int thread, int slot, Shape shape) const {
    const int columns = layout_.column_slots(shape);
    return {shape.rows == 1 ? 0 : layout_.row(thread, slot / columns),
            shape.columns == 1 ? 0 : layout_.column(thread, slot % columns, shape)};
  }

  /// Looks at what each thread would get, so it needs no rule about which indices stay in a warp.
  std::optional<Shuffle> plan() {
    // More shuffles for an element than this cost more than a store and a load.
    constexpr std::size_t most_sources = 4;
    if (!known_.is_known(lane_) || !known_.is_known(slot_)) return std::nullopt;
    Shuffle shuffle{std::vector<std::vector<Shuffle::Source>>(layout_.slots(result_))};
    for (int own = 0; own < std::ssize(shuffle.sources); ++own) {
      std::vector<Shuffle::Source>& sources = shuffle.sources[own];
      for (int thread = 0; thread < layout_.threads; ++thread) {
        std::pair<int, int> at = element(thread, own, result_);
        if (at.first >= result_.rows || at.second >= result_.columns) continue;
        if (layout_.is_transposed) std::swap(at.first, at.second);
        const auto here = [&](Value value) {
          return static_cast<int>(known_.at(value, at.first, at.second));
        };
        const int slot = here(slot_);
        if (slot < 0) continue;
        const auto holds = [&](int holder) {
          return element(holder, slot, source_) == std::pair(here(row_), here(column_));
        };
        if (slot >= layout_.slots(source_) || !holds(thread / 32 * 32 + here(lane_)))
          return std::nullopt;
        auto source = std::ranges::find(sources, slot, &Shuffle::Source::slot);
        if (source == sources.end()) source = sources.insert(source, {slot});
        source->crosses_lanes |= !holds(thread);
      }
      if (sources.size() > most_sources) return std::nullopt;
    }
    return shuffle;
  }

  Grid& grid_;
  KnownTiles& known_;
  Op& op_;
  Layout layout_;
  /// These four are as the layout sees them.
  Shape source_, result_;
  Value row_, column_;
  std::vector<Op> ops_;
  Builder b_;
  Value lane_ = no_value, slot_ = no_value;
};

/// Whether a gather only leaves each thread's bytes where they are, for the one dot that uses it.
bool packs_in_place(const Grid& grid, KnownTiles& known, const Op& gather, const Dot& dot) {
  const Value tile = gather.operands[0];
  const Shape shape = grid.kernel.shape(tile);
  const Layout& layout = grid.layouts[gather.attributes.layout];
  if (size_of(grid.kernel.dtype(tile)) != 1 || layout.is_transposed ||
      left_layout(grid, dot) != layout || !grid.is_in_registers(tile) ||
      grid.layout_of(tile) != layout || grid.kernel.shape(gather.result()) != shape ||
      !known.is_known(gather.operands[1]) || !known.is_known(gather.operands[2])) {
    return false;
  }
  for (int i = 0; i < shape.size(); ++i) {
    const int row = i / shape.columns;
    const int column = i % shape.columns;
    if (std::cmp_not_equal(known.at(gather.operands[1], row, column), row) ||
        std::cmp_not_equal(known.at(gather.operands[2], row, column), fragment_column(column))) {
      return false;
    }
  }
  return true;
}

}  // namespace

Grid shuffle_gathers(Grid grid) {
  const auto is_gather = [](const Op& op) { return op.code == Opcode::gather; };
  if (!contains(grid.kernel.body.ops.back(), is_gather)) return grid;
  KnownTiles known(grid);
  const std::vector<int> use_counts = count_uses(grid.kernel, grid.kernel.body);
  std::unordered_map<Value, const Dot*> only_left_of;
  walk(grid.program(), [&](const Op& op) {
    if (op.code == Opcode::dot && use_counts[op.operands[0]] == 1)
      only_left_of[op.operands[0]] = &grid.dot_of(op);
  });
  rewrite(grid.kernel, grid.program(), [&](Op& op, Builder& builder) {
    if (!is_gather(op)) return false;
    const auto dot = only_left_of.find(op.result());
    if (dot != only_left_of.end() && packs_in_place(grid, known, op, *dot->second)) {
      op.code = Opcode::convert;
      op.operands.resize(1);
      op.attributes.flag = true;
      grid.kernel.values[op.result()].storage = Storage::packed;
    } else {
      ShufflePlanner(grid, known, op).run(builder);
    }
    known.forget_elements();
    return false;
  });
  return grid;
}

}  // namespace kiln::codegen::cuda
