// The IR: typed SSA with structured control flow. A kernel is a plain value that passes take and
// return.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/opcode.hpp"
#include "ir/scalar.hpp"
#include "ir/schedule.hpp"
#include "ir/source.hpp"

namespace kiln::ir {

namespace syntax {
class ModuleLoader;
}  // namespace syntax

/// An index into Kernel::values.
using Value = std::uint32_t;
inline constexpr Value no_value = ~Value{0};

/// A dtype, or one of the kernel's type variables.
struct Type {
  DType dtype = DType::boolean;
  int variable = -1;
  /// The variable's dtype, but f32 in place of a narrower one. Only a derivative has such types.
  bool is_widened = false;

  Type() = default;
  Type(DType concrete) : dtype(concrete) {}
  static Type of_variable(std::size_t index) {
    Type type;
    type.variable = static_cast<int>(index);
    return type;
  }

  [[nodiscard]] bool is_variable() const { return variable >= 0; }
  /// The dtype in a call that gives each type variable one of `types`.
  [[nodiscard]] DType in(std::span<const DType> types) const {
    if (!is_variable()) return dtype;
    return is_widened && is_narrow_float(types[variable]) ? DType::f32 : types[variable];
  }
  friend bool operator==(Type, Type) = default;
};

/// A scalar is 1 by 1. Along an axis of size 1, a value repeats to meet any other size.
struct Shape {
  int rows = 1, columns = 1;

  [[nodiscard]] bool is_tile() const { return rows > 1 || columns > 1; }
  [[nodiscard]] bool is_matrix() const { return rows > 1 && columns > 1; }
  [[nodiscard]] bool repeats_to(Shape whole) const {
    return (rows == 1 || rows == whole.rows) && (columns == 1 || columns == whole.columns);
  }
  [[nodiscard]] int size() const { return rows * columns; }
  [[nodiscard]] Shape transposed() const { return {columns, rows}; }
  /// The shape that both repeat to.
  Shape operator|(Shape other) const {
    return {std::max(rows, other.rows), std::max(columns, other.columns)};
  }
  friend bool operator==(Shape, Shape) = default;
};

/// What the index analysis has found about a tile's read or write.
struct AccessPattern {
  /// Why a row cannot be moved in vectors of 16 bytes.
  enum class Obstacle : std::uint8_t { none, layout, scattered, start, length, mask };

  /// Each aligned group of this many columns is adjacent in memory, aligned to its size, and masked
  /// as one.
  int vector = 1;
  Obstacle obstacle = Obstacle::none;
  /// Whether neighbours in a row, or in a column, are neighbours in memory, aligned or not.
  bool has_adjacent_columns = false, has_adjacent_rows = false;
  /// Whether the columns are adjacent, and the mask keeps one range of them in each row.
  bool has_column_range = false;
  /// Each aligned group of this many columns reads one element.
  int equal_columns = 1;
  /// For a tile that is made of boxes of its tensor: the axis that the rows go along, and the rows
  /// of each box. Each of those rows stands for `equal_rows` rows of the tile.
  int row_axis = -1;
  int box_rows = 0, equal_rows = 1;

  friend bool operator==(const AccessPattern&, const AccessPattern&) = default;
};

/// What a back end that schedules a grid notes on an operation: see codegen/cuda/schedule/grid.hpp.
struct Attributes {
  int layout = -1, buffer = -1;
  int number = 0;
  bool flag = false;

  friend bool operator==(const Attributes&, const Attributes&) = default;
};

/// Where a value of a scheduled grid lives.
enum class Storage : std::uint8_t {
  /// A scalar, or a tile that is worked out from its row and column wherever it is needed.
  rematerialized,
  registers,
  /// In registers, two 16-bit or four 8-bit columns to each.
  packed,
  /// In one slot of a buffer.
  shared,
};

struct Op;

struct Block {
  std::vector<Value> arguments;
  std::vector<Op> ops;
  std::vector<Value> yields;

  bool operator==(const Block& other) const;
};

/// Beyond arithmetic, the operations are laid out like this:
///
///   load       (indices..., mask if `is_masked`) of `parameter`; a [*n] tensor has one index
///   store      (indices..., mask if `is_masked`, value) to `parameter`
///   is_expanded  of `parameter`, along the axis in `literal`
///   has_aligned_rows, is_column_major  of `parameter`'s layout class
///   scratch    (extents...) declares `parameter`
///   require, assertion (condition, values...) and print (values...), with `text` as the format
///   branch     (condition); two blocks, which yield the results
///   loop       (first, end, initial...); one block (index, carried...), which yields the next.
///              With `is_while`, the first variable is a bool, and the loop also ends before an
///              iteration that would start with it false
///   gather     (tile, row, column): the tile's elements at those indices, or 0 outside it
///   scatter_add (values, row, column, rows, columns): a tile of that size, of the sums of the
///              values whose indices name each element. The two are each other's derivative
///   each       (count); one block (index, and the block's index if `block_size` is set), which
///              yields what `combiners` reduce to the results. Those in `member_results` are
///              joined over one member of a list, and the others over all
///   grid       (extents..., a value for each of `knobs`); one block (an i32 for each extent).
///              The passes leave (count), one index, and the knobs' values in `schedule`
///   read       (address, offset, mask): the element `offset` past `address`, or 0 unless `mask`
///   write      (address, offset, mask, value)
///              A read or a write of a tile has more operands: see ir/tile_access.hpp
///   stream_read (address) and stream_write (address, value): this element of a dense tensor
///   sum_to     (value, like): summed or repeated along each axis, to the shape of `like`. Only a
///              derivative has it, and only until shapes have been inferred
///   barrier    every element of the block reaches it before any goes on
struct Op {
  Opcode code = Opcode::constant;
  std::vector<Value> operands;
  std::vector<Value> results;
  std::vector<Block> blocks;
  Location location;

  Scalar literal;
  /// An index into Kernel::parameters, for `present` and for access to memory.
  int parameter = -1;
  /// What `same_type` compares.
  std::array<Type, 2> types;
  std::int64_t block_size = 0;
  std::vector<Opcode> combiners;
  /// Positions in `results`, in rising order.
  std::vector<std::size_t> member_results;
  std::string text;
  bool is_masked = false;
  bool is_while = false;
  /// A store or a write that joins its value to what is there, by `combiner`: add, min or max. Its
  /// result, if it has one, is what was there, or 0 where nothing is written.
  bool is_atomic = false;
  Opcode combiner = Opcode::add;
  std::vector<Knob> knobs;
  Schedule schedule;
  AccessPattern pattern;
  Attributes attributes;

  [[nodiscard]] Value result() const { return results.front(); }
  [[nodiscard]] bool is_member_result(std::size_t i) const {
    return std::ranges::count(member_results, i) > 0;
  }
  friend bool operator==(const Op&, const Op&) = default;
};

struct TypeVariable {
  std::string name;
  DTypeSet allowed;
};

struct Dimension {
  std::string name;
  Value value = no_value;
  /// Written `*n`: it stands for a whole shape, and its value is the number of elements.
  bool is_erased = false;
  bool is_constant = false;
};

struct Axis {
  /// An index into Kernel::dimensions, or -1 for a fixed `size`.
  int dimension = -1;
  std::int64_t size = 0;
  /// Written `n | 1`: a size of 1 is accepted too, and repeats along the axis.
  bool broadcasts = false;
  /// Written `n?`: a tensor may lack this leading axis, which then has size 1.
  bool is_optional = false;
};

class LengthChoice;

struct Parameter {
  enum class Kind : std::uint8_t { tensor, scalar, constant, scratch };

  std::string name;
  Kind kind = Kind::tensor;
  Type type;
  std::vector<Axis> axes;
  bool is_erased = false;
  bool is_read = true;
  bool is_written = false;
  bool is_optional = false;
  /// Whether a list call takes one for each member.
  bool per_member = false;
  /// Whether `exchange_axes` has swapped its last two.
  bool has_exchanged_axes = false;
  std::optional<Scalar> default_value;
  std::shared_ptr<const LengthChoice> default_choice;
  Location location;

  /// A scalar's value, or a tensor's address.
  Value value = no_value;
  /// A scratch tensor's sizes. Other tensors have `axes`.
  std::vector<Value> extents;

  [[nodiscard]] bool is_tensor() const { return kind == Kind::tensor || kind == Kind::scratch; }
  [[nodiscard]] bool may_be_omitted() const {
    return is_optional || default_value || default_choice;
  }
  [[nodiscard]] std::size_t rank() const { return axes.size() + extents.size(); }
  [[nodiscard]] std::size_t optional_axes() const {
    return std::ranges::count_if(axes, &Axis::is_optional);
  }
  /// The number that the call's tensor has for an axis.
  [[nodiscard]] int given_axis(int axis) const {
    const int last = static_cast<int>(rank()) - 1;
    return has_exchanged_axes && axis >= last - 1 ? 2 * last - 1 - axis : axis;
  }
  /// The axis whose stride a layout class speaks of: the last, unless it is declared to have
  /// size 1.
  [[nodiscard]] std::size_t inner_axis() const {
    const bool is_column = axes.size() > 1 && axes.back().dimension < 0 && axes.back().size == 1;
    return rank() - (is_column ? 2 : 1);
  }
};

/// A value that a launch takes from the call.
struct Input {
  enum class Kind : std::uint32_t {
    /// The value or the address of parameter `index`.
    argument,
    dimension,
    /// The stride along `axis` of parameter `index`. A [*n] tensor has the merged axes.
    stride,
    /// The size of merged axis `axis` of the [*n] tensors.
    merged_size,
    /// The address of this member's words for values that pass between stages on the device.
    slots,
    /// Whether this is the member that writes the tensors which all members share.
    is_last_member,
    /// For stage number `index`, which reduces: where this member's chunks leave their results,
    /// where the results of all members begin, and how many chunks there are in all.
    member_partials,
    partials,
    partial_count,
    /// The size of `axis` of parameter `index`, as the call gave it.
    extent,
    /// The GPU's multiprocessors.
    processors,
    /// The address of a word of workspace for stage number `index`.
    counter,
    /// This member's position in its list, or -1 in a call without lists.
    member,
  };

  Value value = no_value;
  Kind kind = Kind::argument;
  int index = 0;
  int axis = 0;
};

struct ValueInfo {
  Type type;
  /// The name in the source, if it had one. Only for people.
  std::string name;
  /// Known once shapes have been inferred.
  Shape shape;
  /// Known once a grid has been scheduled. `home` is the layout or the buffer.
  Storage storage = Storage::rematerialized;
  int home = -1;
};

struct Kernel {
  std::string name;
  std::string documentation;
  Location location;
  std::vector<TypeVariable> type_variables;
  std::vector<Dimension> dimensions;
  /// The declared parameters, then the scratch tensors.
  std::vector<Parameter> parameters;
  std::vector<Input> inputs;
  std::vector<ValueInfo> values;
  Block body;
  std::vector<std::shared_ptr<const SourceFile>> sources;
  /// The parsed files, from which its derivative can be made.
  std::shared_ptr<const syntax::ModuleLoader> modules;
  /// The settings that tuning has put into the body, such as "stages=3", or else empty.
  std::string choices;

  Value new_value(Type type, std::string value_name = {});
  Value new_input(Type type, std::string value_name, Input input);

  /// Another value with the same type, name, shape and storage.
  Value new_value_like(Value model);

  [[nodiscard]] Type type(Value value) const { return values[value].type; }
  /// The kernel must be specialized.
  [[nodiscard]] DType dtype(Value value) const { return values[value].type.dtype; }
  [[nodiscard]] Shape shape(Value value) const { return values[value].shape; }
  [[nodiscard]] Shape shape_of_all(std::span<const Value> all) const;
  [[nodiscard]] DTypeSet possible_dtypes(Type of) const;
  [[nodiscard]] std::string name_of(Type of) const;
  [[nodiscard]] std::size_t declared_parameters() const;
  [[nodiscard]] bool takes_lists() const;
  [[nodiscard]] bool is_tiled() const;
};

/// Calls `visit` on every operation in the block, at any depth, parents first.
template <typename BlockType, typename Visitor>
void walk(BlockType& block, const Visitor& visit) {
  for (auto& op : block.ops) {
    visit(op);
    for (auto& inner : op.blocks) walk(inner, visit);
  }
}

/// Whether `op`, or any operation inside it, satisfies `test`.
template <typename Test>
bool contains(const Op& op, const Test& test) {
  if (test(op)) return true;
  for (const Block& block : op.blocks) {
    for (const Op& inner : block.ops) {
      if (contains(inner, test)) return true;
    }
  }
  return false;
}

/// Calls `visit` on every value that `op`, or anything inside it, uses.
template <typename OpType, typename Visitor>
void for_each_use(OpType& op, const Visitor& visit) {
  for (auto& operand : op.operands) visit(operand);
  for (auto& block : op.blocks) {
    for (auto& inner : block.ops) for_each_use(inner, visit);
    for (auto& yielded : block.yields) visit(yielded);
  }
}

/// The values that `op` uses and does not define, in order of first use.
std::vector<Value> captures_of(const Op& op);

/// How often each value is used in the block, at any depth.
std::vector<int> count_uses(const Kernel& kernel, const Block& block);

/// The indices of a load or a store.
std::span<const Value> indices_of(const Op& access);

/// The operation that defines each value, or null for an input or a block's argument.
std::vector<const Op*> definitions_in(const Kernel& kernel, const Block& block);

/// Throws the CompileError for touching a tensor that the call left out.
[[noreturn]] void refuse_absent_tensor(const Kernel& kernel, const Op& access);

inline bool is_stage(const Op& op) { return op.code == Opcode::each || op.code == Opcode::grid; }
/// Whether it is a `for` round stages, which is unrolled once its bounds are known.
inline bool repeats_stages(const Op& op) {
  return op.code == Opcode::loop && !op.is_while && contains(op, is_stage);
}
inline bool is_stream(const Op& op) {
  return op.code == Opcode::stream_read || op.code == Opcode::stream_write;
}

/// The parts of a `loop`, by name.
template <typename OpType>
struct LoopView {
  OpType& op;

  [[nodiscard]] auto& first() const { return op.operands[0]; }
  [[nodiscard]] auto& end() const { return op.operands[1]; }
  [[nodiscard]] auto& body() const { return op.blocks[0]; }
  [[nodiscard]] auto& index() const { return body().arguments[0]; }
  [[nodiscard]] std::size_t variables() const { return op.results.size(); }
  /// The variable that must hold for an iteration to run, or `no_value`.
  [[nodiscard]] Value condition() const { return op.is_while ? current(0) : no_value; }
  /// Variable `i` before the loop, at the start of an iteration, and at its end.
  [[nodiscard]] auto& initial(std::size_t i) const { return op.operands[i + 2]; }
  [[nodiscard]] auto& current(std::size_t i) const { return body().arguments[i + 1]; }
  [[nodiscard]] auto& next(std::size_t i) const { return body().yields[i]; }
};
template <typename OpType>
LoopView(OpType&) -> LoopView<OpType>;

/// Takes result `i` from a branch or a loop, with all that passes it on.
void drop_result(Op& op, std::ptrdiff_t i);

bool has_effect(const Op& op);
/// Whether it is a `require`, or holds one.
bool has_requirement(const Op& op);
/// Whether it, or anything inside it, stores to a tensor that is not scratch.
bool writes_argument(const Kernel& kernel, const Op& op);
/// Whether it is arithmetic, or control flow around nothing else.
bool is_pure(const Op& op);

/// Throws ArgumentError for a negative size, or for more than any machine has.
std::int64_t scratch_bytes(std::string_view kernel, DType dtype,
                           std::span<const std::int64_t> shape);

/// The format of a `print`, `assert` or `require`, with each "{}" replaced by the next value.
std::string format_message(std::string_view format, const std::vector<Scalar>& values);

}  // namespace kiln::ir
