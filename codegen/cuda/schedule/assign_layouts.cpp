#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/load_remarks.hpp"
#include "codegen/cuda/schedule/passes.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {
namespace {

/// Joins values and operations into classes that share a layout. What cannot join is converted
/// later.
class LayoutAssigner {
 public:
  explicit LayoutAssigner(Grid& grid) : grid_(grid), classes_(grid.kernel.values.size()) {
    for (Value value = 0; value < classes_.size(); ++value)
      classes_[value] = {.parent = value, .largest = grid.kernel.shape(value)};
  }

  void run() {
    walk(grid_.program(), [&](Op& op) { survey(op); });
    for (const auto& [size, link] : links_) join(link.first, link.second);
    walk(grid_.program(), [&](const Op& op) {
      if (op.code != Opcode::dot) return;
      prefer(op.operands[0], left_layout(grid_, grid_.dot_of(op)));
      for (const std::size_t side : {0, 1}) {
        if (grid_.dot_of(op).must_transpose(side))
          prefer(op.operands[side], layout_to_transpose(op.operands[side]));
      }
    });
    for (const auto& [result, source] : outgrown_) {
      if (class_of(result).layout >= 0) join(result, source);
    }
    for (const auto& [op, node] : nodes_) op->attributes.layout = layout_of(node);
    const auto place = [&](Value value) {
      if (grid_.is_in_registers(value)) grid_.kernel.values[value].home = layout_of(value);
    };
    walk(grid_.program(), [&](const Op& op) {
      std::ranges::for_each(op.results, place);
      for (const Block& block : op.blocks) std::ranges::for_each(block.arguments, place);
    });
  }

 private:
  struct Class {
    Value parent = 0;
    Shape largest;
    int layout = -1;
    int vector = 4;
    /// Atomic adds are fastest when a warp's addresses are adjacent, which bounds the vector.
    int most_vector = 16;
    bool touches_tensors = false;
    bool reduces_rows = false;
    /// Whether some access moves aligned vectors, shifted ones, or adjacent elements one by one.
    bool moves_vectors = false, moves_runs = false, moves_elements = false;
  };

  Class& class_of(Value value) {
    while (classes_[value].parent != value)
      value = classes_[value].parent = classes_[classes_[value].parent].parent;
    return classes_[value];
  }

  void join(Value x, Value y) {
    Class& a = class_of(x);
    Class& b = class_of(y);
    if (&a == &b || (a.layout >= 0 && b.layout >= 0 && a.layout != b.layout)) return;
    a = {a.parent,
         a.largest | b.largest,
         std::max(a.layout, b.layout),
         std::max(a.vector, b.vector),
         std::min(a.most_vector, b.most_vector),
         a.touches_tensors || b.touches_tensors,
         a.reduces_rows || b.reduces_rows,
         a.moves_vectors || b.moves_vectors,
         a.moves_runs || b.moves_runs,
         a.moves_elements || b.moves_elements};
    b.parent = a.parent;
  }

  void link(Value node, Value operand) {
    if (grid_.is_in_registers(operand))
      links_.emplace(grid_.kernel.shape(operand).size(), std::pair(node, operand));
  }

  void survey_control(const Op& op) {
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      if (!grid_.is_in_registers(op.results[i])) continue;
      for (const Block& block : op.blocks) link(op.results[i], block.yields[i]);
      if (op.code != Opcode::loop) continue;
      join(op.results[i], LoopView{op}.current(i));
      link(op.results[i], LoopView{op}.initial(i));
    }
  }

  void survey(Op& op) {
    if (!op.blocks.empty()) return survey_control(op);
    const bool has_tile = !op.results.empty() && grid_.is_in_registers(op.result());
    if (!has_tile && op.code != Opcode::write && op.code != Opcode::dot &&
        op.code != Opcode::gather && !is_reduction(op.code))
      return;
    const auto node = static_cast<Value>(has_tile ? op.result() : classes_.size());
    if (!has_tile) classes_.push_back({.parent = node});
    nodes_.emplace_back(&op, node);
    Class& own = class_of(node);
    own.largest = own.largest | grid_.extent_of(op);
    own.layout = std::max(own.layout, op.attributes.layout);
    if (op.code == Opcode::dot) {
      for (const Value operand : std::span(op.operands).subspan(2)) link(node, operand);
      return;
    }
    if (op.code == Opcode::transpose) return;
    // A reduction with a combiner is made of gathers.
    own.reduces_rows |= is_row_reduction(op.code) || op.code == Opcode::gather;
    // A gather can stay in registers only in its source's layout. That may not suit a larger
    // result, so the source follows such a result only where a dot has fixed its layout.
    const bool outgrows =
        op.code == Opcode::gather && (grid_.extent_of(op) | grid_.kernel.shape(op.operands[0])) !=
                                         grid_.kernel.shape(op.operands[0]);
    for (const Value operand : inputs_of(op).subspan(outgrows ? 1 : 0)) link(node, operand);
    if (outgrows && grid_.is_in_registers(op.operands[0]))
      outgrown_.emplace_back(node, op.operands[0]);
    if (op.code == Opcode::load_shared)
      own.vector = std::max(own.vector, 16 / static_cast<int>(size_of(grid_.kernel.dtype(node))));
    if (op.code == Opcode::read || op.code == Opcode::write) survey_access(op, own);
  }

  void survey_access(const Op& op, Class& own) const {
    own.vector = std::max(own.vector, op.pattern.vector);
    own.moves_vectors |= op.pattern.vector > 1;
    own.moves_elements |= op.pattern.has_adjacent_columns && op.pattern.vector == 1;
    if (grid_.wants_realigning(op)) {
      const DType dtype = grid_.kernel.parameters[op.parameter].type.dtype;
      own.vector = std::max(own.vector, 16 / static_cast<int>(size_of(dtype)));
      own.moves_vectors = own.moves_runs = true;
    }
    own.touches_tensors |= grid_.extent_of(op).is_matrix();
    if (op.is_atomic && grid_.extent_of(op).columns > 1) {
      own.most_vector = grid_.can_add_vectors(op) ? op.pattern.vector : 1;
    }
  }

  void prefer(Value factor, const std::optional<Layout>& wanted) {
    if (!wanted || !grid_.is_in_registers(factor)) return;
    Class& own = class_of(factor);
    if (own.layout < 0 && !(wanted->is_transposed && own.touches_tensors))
      own.layout = grid_.add(*wanted);
  }

  /// It loads a tile from shared memory, and stores the transpose, with few conflicts of banks.
  [[nodiscard]] Layout layout_to_transpose(Value tile) const {
    const int down = std::gcd(grid_.warps(), ceil_div(grid_.kernel.shape(tile).columns, 16));
    return {Layout::Kind::mma, 32 * grid_.warps(), grid_.warps() / down, 2, true};
  }

  int layout_of(Value node) {
    Class& own = class_of(node);
    if (own.layout < 0) own.layout = grid_.add(blocked_layout_for(own));
    return own.layout;
  }

  [[nodiscard]] Layout blocked_layout_for(const Class& own) const {
    const int threads = 32 * grid_.warps();
    const int vector = std::min(own.vector, own.most_vector);
    if (!grid_.dots.empty()) return blocked_layout(threads, own.largest, vector);
    // Single elements coalesce only if neighbouring lanes have neighbouring ones.
    Layout layout =
        blocked_layout(threads, own.largest, own.moves_elements && !own.moves_vectors ? 1 : vector);
    // A row that stays in one warp is reduced with no barrier.
    const bool prefers_few_warps = (own.reduces_rows || own.moves_runs) && grid_.blocks == 1;
    while (prefers_few_warps && layout.across > 32 && 2 * layout.row_period() <= own.largest.rows)
      layout.across /= 2;
    if (own.moves_runs && layout.across >= 32)
      layout.run = ceil_div(own.largest.columns, layout.across * layout.vector);
    return layout;
  }

  Grid& grid_;
  std::vector<Class> classes_;
  /// By the size of the tile that would have to be converted, the largest first.
  std::multimap<int, std::pair<Value, Value>, std::greater<>> links_;
  std::vector<std::pair<Op*, Value>> nodes_;
  std::vector<std::pair<Value, Value>> outgrown_;
};

}  // namespace

Grid assign_layouts(Grid grid) {
  LayoutAssigner(grid).run();
  remark_on_unshifted_rows(grid);
  return grid;
}

}  // namespace kiln::codegen::cuda
