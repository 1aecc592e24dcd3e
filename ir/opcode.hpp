// Every operation of the IR, defined once. The parser, the printer, the verifier and the test of
// the manual all read this table.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "ir/scalar.hpp"

namespace kiln::ir {

enum class Notation : std::uint8_t {
  prefix,
  infix,
  call,
  /// Has syntax of its own.
  special,
  /// Made by passes; kernel text cannot name it.
  internal,
};

enum class Nature : std::uint8_t {
  /// Each result element is a function of the same element of the operands.
  arithmetic,
  /// Has no effect, but depends on memory or on other elements.
  reading,
  /// Makes a tile, or moves values between the places of one.
  tile,
  /// What a schedule may be chosen by: a fact about the target, or what tuning found there.
  target,
  /// Kept even when nothing uses its results.
  effect,
  /// Owns blocks, and has the effects that they have.
  control,
};

// name, spelling, notation, nature, operand count, operand dtypes, infix precedence
#define KILN_OPCODES(X)                                                          \
  X(constant, "constant", special, arithmetic, 0, all_dtypes, 0)                 \
  X(same_type, "same_type", special, arithmetic, 0, all_dtypes, 0)               \
  X(present, "present", special, arithmetic, 0, all_dtypes, 0)                   \
  X(is_expanded, "is_expanded", special, arithmetic, 0, all_dtypes, 0)           \
  X(has_aligned_rows, "has_aligned_rows", special, arithmetic, 0, all_dtypes, 0) \
  X(is_column_major, "is_column_major", special, arithmetic, 0, all_dtypes, 0)   \
  X(cast, "cast", special, arithmetic, 1, all_dtypes, 0)                         \
  X(bitcast, "bitcast", special, arithmetic, 1, numbers, 0)                      \
  X(negate, "-", prefix, arithmetic, 1, numbers, 0)                              \
  X(bit_not, "~", prefix, arithmetic, 1, integers, 0)                            \
  X(logical_not, "not", prefix, arithmetic, 1, booleans, 3)                      \
  X(logical_or, "or", infix, arithmetic, 2, booleans, 1)                         \
  X(logical_and, "and", infix, arithmetic, 2, booleans, 2)                       \
  X(equal, "==", infix, arithmetic, 2, all_dtypes, 4)                            \
  X(not_equal, "!=", infix, arithmetic, 2, all_dtypes, 4)                        \
  X(less, "<", infix, arithmetic, 2, numbers, 4)                                 \
  X(less_equal, "<=", infix, arithmetic, 2, numbers, 4)                          \
  X(greater, ">", infix, arithmetic, 2, numbers, 4)                              \
  X(greater_equal, ">=", infix, arithmetic, 2, numbers, 4)                       \
  X(bit_or, "|", infix, arithmetic, 2, integers, 5)                              \
  X(bit_xor, "^", infix, arithmetic, 2, integers, 6)                             \
  X(bit_and, "&", infix, arithmetic, 2, integers, 7)                             \
  X(shift_left, "<<", infix, arithmetic, 2, integers, 8)                         \
  X(shift_right, ">>", infix, arithmetic, 2, integers, 8)                        \
  X(add, "+", infix, arithmetic, 2, numbers, 9)                                  \
  X(subtract, "-", infix, arithmetic, 2, numbers, 9)                             \
  X(multiply, "*", infix, arithmetic, 2, numbers, 10)                            \
  X(divide, "/", infix, arithmetic, 2, numbers, 10)                              \
  X(remainder, "%", infix, arithmetic, 2, integers, 10)                          \
  X(abs, "abs", call, arithmetic, 1, numbers, 0)                                 \
  X(min, "min", call, arithmetic, 2, numbers, 0)                                 \
  X(max, "max", call, arithmetic, 2, numbers, 0)                                 \
  X(fma, "fma", call, arithmetic, 3, floats, 0)                                  \
  X(sqrt, "sqrt", call, arithmetic, 1, floats, 0)                                \
  X(floor, "floor", call, arithmetic, 1, floats, 0)                              \
  X(ceil, "ceil", call, arithmetic, 1, floats, 0)                                \
  X(trunc, "trunc", call, arithmetic, 1, floats, 0)                              \
  X(round, "round", call, arithmetic, 1, floats, 0)                              \
  X(popcount, "popcount", call, arithmetic, 1, integers, 0)                      \
  X(leading_zeros, "leading_zeros", call, arithmetic, 1, integers, 0)            \
  X(multiply_high, "multiply_high", call, arithmetic, 2, integers, 0)            \
  X(select, "select", call, arithmetic, 3, all_dtypes, 0)                        \
  X(distinct, "distinct", call, arithmetic, 1, integers, 0)                      \
  X(block_sum, "block_sum", call, reading, 1, summable, 0)                       \
  X(block_min, "block_min", call, reading, 1, summable, 0)                       \
  X(block_max, "block_max", call, reading, 1, summable, 0)                       \
  X(fast_exp2, "fast_exp2", call, arithmetic, 1, single, 0)                      \
  X(fast_log2, "fast_log2", call, arithmetic, 1, single, 0)                      \
  X(fast_tanh, "fast_tanh", call, arithmetic, 1, single, 0)                      \
  X(approximable, "approximable", call, arithmetic, 2, floats, 0)                \
  X(row_index, "row_index", call, tile, 1, integers, 0)                          \
  X(column_index, "column_index", call, tile, 1, integers, 0)                    \
  X(broadcast, "broadcast", call, tile, 3, all_dtypes, 0)                        \
  X(transpose, "transpose", call, tile, 1, all_dtypes, 0)                        \
  X(rows_of, "rows_of", call, tile, 1, all_dtypes, 0)                            \
  X(columns_of, "columns_of", call, tile, 1, all_dtypes, 0)                      \
  X(gather, "t[rows, columns]", special, tile, 3, all_dtypes, 0)                 \
  X(scatter_add, "scatter_add", call, tile, 5, summable, 0)                      \
  X(dot, "dot", call, tile, 3, dot_factors, 0)                                   \
  X(row_sum, "row_sum", call, tile, 1, summable, 0)                              \
  X(row_min, "row_min", call, tile, 1, summable, 0)                              \
  X(row_max, "row_max", call, tile, 1, summable, 0)                              \
  X(column_sum, "column_sum", call, tile, 1, summable, 0)                        \
  X(column_min, "column_min", call, tile, 1, summable, 0)                        \
  X(column_max, "column_max", call, tile, 1, summable, 0)                        \
  X(target_has_warps, "target_has_warps", call, target, 0, all_dtypes, 0)        \
  X(target_has_wgmma, "target_has_wgmma", call, target, 0, all_dtypes, 0)        \
  X(target_sm, "target_sm", call, target, 0, all_dtypes, 0)                      \
  X(target_shared_bytes, "target_shared_bytes", call, target, 0, all_dtypes, 0)  \
  X(target_processors, "target_processors", call, target, 0, all_dtypes, 0)      \
  X(tunable, "tunable", call, target, 3, all_dtypes, 0)                          \
  X(load, "load", special, reading, 0, all_dtypes, 0)                            \
  X(store, "store", special, effect, 0, all_dtypes, 0)                           \
  X(scratch, "scratch", special, effect, 0, all_dtypes, 0)                       \
  X(require, "require", special, effect, 0, all_dtypes, 0)                       \
  X(assertion, "assert", special, effect, 0, all_dtypes, 0)                      \
  X(print, "print", special, effect, 0, all_dtypes, 0)                           \
  X(branch, "if", special, control, 1, all_dtypes, 0)                            \
  X(loop, "for", special, control, 0, all_dtypes, 0)                             \
  X(each, "each", special, control, 1, all_dtypes, 0)                            \
  X(grid, "grid", special, control, 0, all_dtypes, 0)                            \
  X(read, "read", internal, reading, 3, all_dtypes, 0)                           \
  X(write, "write", internal, effect, 4, all_dtypes, 0)                          \
  X(stream_read, "stream_read", internal, reading, 1, all_dtypes, 0)             \
  X(stream_write, "stream_write", internal, effect, 2, all_dtypes, 0)            \
  X(fast_divide, "fast_divide", internal, arithmetic, 2, single, 0)              \
  X(columns_below, "columns_below", internal, tile, 2, integers, 0)              \
  X(sum_to, "sum_to", internal, tile, 2, all_dtypes, 0)                          \
  X(barrier, "barrier", internal, effect, 0, all_dtypes, 0)                      \
  KILN_SCHEDULED_OPCODES(X)

// Those of a scheduled grid, which codegen/cuda/schedule/grid.hpp describes.
#define KILN_SCHEDULED_OPCODES(X)                                       \
  X(convert, "convert", internal, tile, 0, all_dtypes, 0)               \
  X(combine, "combine", internal, tile, 0, all_dtypes, 0)               \
  X(shuffle, "shuffle", internal, tile, 0, all_dtypes, 0)               \
  X(vote, "vote", internal, tile, 0, all_dtypes, 0)                     \
  X(next_stage, "next_stage", internal, reading, 0, all_dtypes, 0)      \
  X(acquire, "acquire", internal, effect, 0, all_dtypes, 0)             \
  X(copy, "copy", internal, effect, 0, all_dtypes, 0)                   \
  X(store_shared, "store_shared", internal, effect, 0, all_dtypes, 0)   \
  X(clear, "clear", internal, effect, 0, all_dtypes, 0)                 \
  X(wait, "wait", internal, effect, 0, all_dtypes, 0)                   \
  X(load_shared, "load_shared", internal, reading, 0, all_dtypes, 0)    \
  X(release, "release", internal, effect, 0, all_dtypes, 0)             \
  X(fence, "fence", internal, effect, 0, all_dtypes, 0)                 \
  X(commit_copies, "commit_copies", internal, effect, 0, all_dtypes, 0) \
  X(wait_copies, "wait_copies", internal, effect, 0, all_dtypes, 0)     \
  X(store_async, "store_async", internal, effect, 0, all_dtypes, 0)     \
  X(wait_stores, "wait_stores", internal, effect, 0, all_dtypes, 0)     \
  X(mma_start, "mma_start", internal, effect, 0, all_dtypes, 0)         \
  X(mma_wait, "mma_wait", internal, effect, 0, all_dtypes, 0)           \
  X(take_turn, "take_turn", internal, effect, 0, all_dtypes, 0)         \
  X(pass_turn, "pass_turn", internal, effect, 0, all_dtypes, 0)         \
  X(share, "share", internal, reading, 0, all_dtypes, 0)                \
  X(send, "send", internal, effect, 0, all_dtypes, 0)                   \
  X(receive, "receive", internal, effect, 0, all_dtypes, 0)             \
  X(set_aside, "set_aside", internal, effect, 0, all_dtypes, 0)         \
  X(scale_aside, "scale_aside", internal, effect, 0, all_dtypes, 0)     \
  X(add_aside, "add_aside", internal, effect, 0, all_dtypes, 0)         \
  X(next_program, "next_program", internal, effect, 0, all_dtypes, 0)   \
  X(programs, "programs", internal, control, 0, all_dtypes, 0)          \
  X(role, "role", internal, control, 0, all_dtypes, 0)

/// 16-bit floats are left out: their sums would round at every step.
inline constexpr DTypeSet summable = integers | DTypeSet{DType::f32, DType::f64};

inline constexpr DTypeSet single{DType::f32};

inline constexpr DTypeSet byte_integers{DType::i8, DType::u8};
inline constexpr DTypeSet dot_factors = byte_integers | quarters | halves | single;

/// Whether a dot takes factors of two types, which between them may be any of these.
constexpr bool may_mix_in_dot(DTypeSet both) {
  return byte_integers.contains(both) || quarters.contains(both);
}

enum class Opcode : std::uint8_t {
#define KILN_OPCODE_NAME(name, ...) name,
  KILN_OPCODES(KILN_OPCODE_NAME)
#undef KILN_OPCODE_NAME
};

struct OpcodeInfo {
  Opcode code;
  std::string_view name;
  std::string_view spelling;
  Notation notation;
  Nature nature;
  std::size_t arity;
  DTypeSet accepts;
  int precedence;
};

inline constexpr std::array opcode_table{
#define KILN_OPCODE_ROW(name, spelling, notation, nature, ...) \
  OpcodeInfo{Opcode::name, #name, spelling, Notation::notation, Nature::nature, __VA_ARGS__},
    KILN_OPCODES(KILN_OPCODE_ROW)
#undef KILN_OPCODE_ROW
};

constexpr const OpcodeInfo& info(Opcode code) {
  return opcode_table[static_cast<std::size_t>(code)];
}

constexpr const OpcodeInfo* find_opcode(Notation notation, std::string_view spelling) {
  for (const OpcodeInfo& row : opcode_table) {
    if (row.notation == notation && row.spelling == spelling) return &row;
  }
  return nullptr;
}

constexpr bool is_layout_query(Opcode code) {
  return code == Opcode::has_aligned_rows || code == Opcode::is_column_major;
}
constexpr bool is_arithmetic(Opcode code) { return info(code).nature == Nature::arithmetic; }

constexpr bool is_comparison(Opcode code) {
  return info(code).precedence == info(Opcode::equal).precedence;
}

constexpr bool is_block_reduction(Opcode code) {
  return code == Opcode::block_sum || code == Opcode::block_min || code == Opcode::block_max;
}

/// Joins the elements of each row, leaving one column.
constexpr bool is_row_reduction(Opcode code) {
  return code == Opcode::row_sum || code == Opcode::row_min || code == Opcode::row_max;
}

constexpr bool is_column_reduction(Opcode code) {
  return code == Opcode::column_sum || code == Opcode::column_min || code == Opcode::column_max;
}

constexpr bool is_tile_index(Opcode code) {
  return code == Opcode::row_index || code == Opcode::column_index;
}

constexpr bool is_shape_query(Opcode code) {
  return code == Opcode::rows_of || code == Opcode::columns_of;
}

constexpr bool is_reduction(Opcode code) {
  return is_row_reduction(code) || is_column_reduction(code);
}

/// Each element of the result comes from the same element of the operands, which may repeat.
constexpr bool is_pointwise(Opcode code) {
  return is_arithmetic(code) || code == Opcode::broadcast || code == Opcode::columns_below;
}

/// Its last bits differ from target to target.
constexpr bool is_approximate(Opcode code) {
  return info(code).name.starts_with("fast_") || code == Opcode::approximable;
}

/// Whether only a kernel with a `grid` has a use for it.
constexpr bool belongs_to_tiles(Opcode code) {
  return info(code).nature == Nature::tile || info(code).nature == Nature::target ||
         is_approximate(code) || code == Opcode::grid;
}

/// The operation with which a reduction joins two values.
constexpr Opcode combiner_of(Opcode reduction) {
  if (info(reduction).name.ends_with("sum")) return Opcode::add;
  return info(reduction).name.ends_with("min") ? Opcode::min : Opcode::max;
}

/// The forms of `reduce name = sum(value)`.
struct GlobalReduction {
  std::string_view spelling;
  Opcode combiner;
  DTypeSet accepts;
};

inline constexpr std::array<GlobalReduction, 5> global_reductions{
    {{"sum", Opcode::add, summable},
     {"min", Opcode::min, summable},
     {"max", Opcode::max, summable},
     {"all", Opcode::logical_and, booleans},
     {"any", Opcode::logical_or, booleans}}};

}  // namespace kiln::ir
