// Prints a scheduled grid one operation at a time, in terms of the files in device/. It decides
// nothing but the instructions that one operation takes.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "codegen/cuda/print/workarounds.hpp"
#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/statements.hpp"

namespace kiln::codegen::cuda {

/// What one TMA instruction moves between a tensor and a buffer.
struct TensorMap {
  int buffer = 0, parameter = 0, row_axis = 0, rows = 0;

  friend bool operator==(const TensorMap&, const TensorMap&) = default;
};

/// A gathered copy has a second, for tiles whose rows turn out to be adjacent.
std::vector<TensorMap> tensor_maps_of(const Grid& grid);

class Printer {
 public:
  Printer(const Grid& grid, Statements& statements, detail::CodeWriter& out);

  void print();

 private:
  /// One element of a tile, as C++ expressions. Only a rematerialized tile can do without the
  /// slots, which are those of the layout's own orientation.
  struct Element {
    std::string row, column;
    int layout = -1;
    std::string row_slot, column_slot;
    /// The columns of each warp, in an mma layout.
    int warp_columns = 0;
    /// What has been worked out here so far.
    std::map<Value, std::string> known;
  };
  using Visitor = std::function<void(Element&)>;
  /// Expressions for some of a box's corner, by their axis.
  using Indices = std::map<int, std::string>;

  // control.cpp
  [[nodiscard]] bool is_released_by_threads(int buffer) const;
  void declare_buffers();
  void print_role(const Op& region);
  void renew_thread();
  void print_block(const Block& block);
  void print(const Op& op);
  void print_programs(const Op& op);
  void print_branch(const Op& op);
  void print_loop(const Op& op);
  /// The text of a condition or a bound of `control`.
  std::string steering(const Op& control, Value value);
  static std::string condition(const Op& loop, const std::string& text);
  void declare(Value value);
  void assign(std::span<const Value> targets, std::span<const Value> sources);
  void copy_value(const std::string& target, const std::string& source, Value like);
  [[nodiscard]] int threads() const { return 32 * grid_.roles[role_].warps; }

  // registers.cpp
  void find_fused(const Block& block, const std::vector<int>& uses);
  /// Visits the first element of each group of `step` columns that this thread holds.
  void for_elements(int layout, Shape shape, int step, const Visitor& visit);
  [[nodiscard]] Element element_at(int layout, Shape shape, const std::string& column_slot) const;
  [[nodiscard]] std::string slot(Shape shape, const Element& element) const;
  /// Whether the element is in the tile. If `once`, it holds for one of the threads that share it.
  [[nodiscard]] std::string is_inside(Shape shape, const Element& element, bool once) const;
  /// An expression for the value, after any statements that it needs.
  std::string at(Value value, Element& element);
  std::string compute(const Op& op, Element& element);
  [[nodiscard]] bool is_inline(Value value) const;
  [[nodiscard]] bool is_column_mask(Value mask, int depth) const;
  std::string column_bits(Value mask, Element& element);
  /// Declares `vector`, with so many elements of a tile from column slot `c` on.
  void declare_vector(Value value, int layout, Shape shape, int count);
  /// Declares the array of an operation's result, which may be a scalar.
  std::string declare_result(const Op& op);
  void fill(const std::string& target, const Op& op, Value value);
  void print_pointwise(const Op& op);
  void print_reduction(const Op& op);
  void print_combine(const Op& op);
  void print_shuffle(const Op& op);
  void print_vote(const Op& op);

  // pairs.cpp
  /// An integer tile that may be known to lie from 0 to `highest`, below 2^16. If it has a
  /// `source`, it is some of that tile's low 16 bits, from bit `shift` up.
  struct Halfword {
    std::optional<std::int64_t> highest;
    Value source = no_value;
    std::int64_t shift = 0;
  };
  /// If the tile is an inline `code` of something and a constant of 16 bits, that constant.
  [[nodiscard]] std::optional<std::int64_t> constant_operand(Value tile, Opcode code) const;
  [[nodiscard]] Halfword halfword_of(Value tile) const;
  /// The low 16 bits of two elements, as one word.
  std::string halfwords_at(Value tile, Element& left, Element& right);
  std::optional<std::string> pair_of_integers(Value wide, DType half, Element& left,
                                              Element& right);
  std::string pair_at(Value value, int layout, Shape shape, const std::string& column_slot);

  // tensors.cpp
  [[nodiscard]] int vector_of(const Op& access) const;
  void find_streamed(const Block& block, const std::vector<int>& uses);
  void print_read(const Op& op);
  /// How many narrow elements share a register until the masked and unmasked paths have met, or 1.
  [[nodiscard]] int elements_per_word(const Op& read) const;
  std::string offset_to_read(const Op& op, bool is_masked, Element& element);
  void read_into(const std::string& name, const Op& op, bool is_masked);
  void print_write(const Op& op);
  void write_elements(const Op& op);
  /// What a fused expression starts from.
  [[nodiscard]] std::set<Value> leaves_of(Value value) const;
  [[nodiscard]] bool needs_no_column_slot(Value value) const;
  void print_wide_write(const Op& op);
  void print_wide_write_of_quarters(const Op& op);

  // unaligned.cpp
  [[nodiscard]] bool moves_runs(const Op& op) const;
  /// Calls `function` of device/unaligned.cuh for this warp's run of one row.
  void print_run(const Op& op, std::string_view function, const std::string& values);
  void read_runs(const std::string& name, const Op& op);
  void write_runs(const Op& op);
  [[nodiscard]] bool cuts_runs(const Op& op) const;
  void print_cut(const std::string& name, const Op& select);

  // shared_memory.cpp
  [[nodiscard]] std::string buffer_name(Value tile) const;
  /// Where an element of a slot lies in shared memory.
  std::string address_in(Value tile, const std::string& row, const std::string& column);
  void print_store_shared(const Op& op);
  void print_load_shared(const Op& op);
  void print_gather(const Op& op);
  /// `is_kept` is asked once for each 16 bytes if it goes `by_rows`.
  void print_clear(Value tile, Shape extent, const std::function<std::string(Element&)>& is_kept,
                   bool by_rows = false);
  /// Declares an array for each gathered axis, with its index in each box.
  Indices look_up_boxes(const Op& copy);
  void print_copy(const Op& op);

  // tma.cpp
  [[nodiscard]] std::string map_name(const Op& op, int rows) const;
  /// As TMA takes it, innermost first.
  std::string corner_of(const Op& op, const Indices& known, const std::string& column);
  /// A name for the axis of the rows, and for each other whose index changes between boxes.
  [[nodiscard]] Indices gathered_axes(const Op& op) const;
  void print_tma_copy(const Op& op);
  void print_boxes(const Op& op, int rows, std::string_view number, const Indices& first);
  void print_store_async(const Op& op);

  // dots.cpp
  std::string factor_of(const Op& op, std::size_t side);
  void print_dot(const Op& op);
  void print_wgmma(const Op& op, const std::string& sum, bool accumulates);
  void print_mma_wait(const Op& op);
  void declare_long_sums();
  void print_long_sum(const Op& op);

  const Grid& grid_;
  const ir::Kernel& kernel_;
  Statements& code_;
  detail::CodeWriter& out_;
  std::vector<const Op*> definitions_;
  Workarounds workarounds_;
  std::vector<TensorMap> maps_;
  std::vector<bool> is_fused_;
  /// Large tiles that are read only to be stored again, as a residual is, with that store. It reads
  /// them part by part, since they would not fit beside an accumulator.
  std::map<Value, const Op*> streamed_;
  /// While it is positive, `for_elements` goes over so many column slots, from `part` on.
  int part_columns_ = 0;
  /// The buffers that threads read themselves, as against through wgmma.
  std::set<int> read_by_threads_;
  RoleNumber role_ = consumers;
  Value program_ = no_value;
  /// An `acquire` that is left to its copy, which first looks its rows up.
  std::string late_acquire_;
};

/// "a && b", without what is "true".
std::string both(const std::string& a, const std::string& b);

}  // namespace kiln::codegen::cuda
