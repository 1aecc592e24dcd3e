// Writes what a thread does with its share of each tile: arithmetic, reductions, and accesses to
// memory. Both lowerings use it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "codegen/cuda/statements.hpp"
#include "codegen/cuda/tiles/grid_plan.hpp"

namespace kiln::codegen::cuda::tiles {

/// One place of a tile, as C++ expressions. Only an addressable tile can do without the slots.
struct Place {
  std::string row, column;
  std::string row_slot, column_slot;
  /// What has been worked out here so far.
  std::map<std::pair<ir::Value, bool>, std::string> known;
};

class Fragments {
 public:
  Fragments(const GridPlan& plan, Statements& statements, detail::CodeWriter& out)
      : plan_(plan), kernel_(plan.kernel), layout_(plan.layout), code_(&statements), out_(out) {}

  [[nodiscard]] Statements& code() const { return *code_; }
  /// What `body` declares is forgotten after it, so that the same operations can be written again.
  void in_own_scope(const std::function<void()>& body);

  /// An expression for the value, after any statements that it needs.
  std::string at(ir::Value value, Place& place, bool is_transposed = false);
  /// The arrays that `at` would read.
  [[nodiscard]] std::vector<ir::Value> arrays_behind(ir::Value value) const;
  [[nodiscard]] std::string array(ir::Value value) const;
  [[nodiscard]] int slots(ir::Value value) const;

  /// Any operation on tiles but a dot or a staged read.
  void emit(const ir::Op& op);
  /// Gives a formula an array, for a branch or a loop to pass on.
  void hold(ir::Value value);
  /// After a loop: joins the totals that its threads kept apart.
  void join_totals(const ir::Op& loop);
  void fill(const std::string& target, ir::Shape shape, ir::Value value);
  /// Fills an array with what the dot adds to.
  void start_sum(const std::string& target, const ir::Op& dot);
  /// Fills an array from a 16-bit tile, two columns to a register.
  void fill_pairs(const std::string& target, ir::Value value);
  /// Between two barriers. `before_second` is written before the second.
  void copy_to_shared(ir::Value value, int buffer, std::string_view before_second = {});

 private:
  /// Visits the first place of each run of `run` columns.
  void for_places(ir::Shape shape, int run, const std::function<void(Place&)>& body);
  [[nodiscard]] Place place_at(const std::string& column_slot) const;
  [[nodiscard]] std::string slot(ir::Shape shape, const Place& place) const;
  /// Whether the place is in the tile. If `once`, it holds for one of the threads that share it.
  [[nodiscard]] std::string is_inside(ir::Shape shape, const Place& place, bool once) const;
  [[nodiscard]] int run_of(const ir::Op& access) const;
  /// A condition that a whole warp agrees on, for a column of f32 in registers.
  [[nodiscard]] std::string may_differ_from_one(ir::Value factors) const;

  std::string compute(const ir::Op& op, Place& place, bool is_transposed);
  void emit_read(const ir::Op& op);
  void emit_write(const ir::Op& op);
  void emit_wide_write(const ir::Op& op);
  /// Two adjacent 16-bit elements as one register.
  std::string pair_at(ir::Value value, const std::string& column_slot);
  /// Declares an array with what the reduction gives for this thread's own places.
  void reduce_own(const std::string& name, ir::Opcode reduction, ir::Value source);
  void join_threads(const std::string& name, const ir::Op& reduction);
  void emit_reduction(const ir::Op& op);
  void emit_any_above(const ir::Op& op);
  void emit_transpose(const ir::Op& op);

  const GridPlan& plan_;
  const ir::Kernel& kernel_;
  const Layout& layout_;
  Statements* code_;
  detail::CodeWriter& out_;
};

/// Whether Fragments or a lowering writes it, as against Statements.
bool is_on_tiles(const ir::Kernel& kernel, const ir::Op& op);

}  // namespace kiln::codegen::cuda::tiles
