// A grid as it is scheduled for a GPU: the IR of ir/kernel.hpp, in which each tile has a storage,
// and in which all that is asynchronous is an operation. A tile in shared memory names one slot of
// a buffer, and is `t` below.
//
// In registers. `attributes.layout` says how threads share an operation's work.
//   convert (x)            x in the result's storage, with no exchange between threads. With
//                          `flag` it packs bytes, and column c is x's `fragment_column(c)`
//   row_sum (x) and kin    over the elements of one thread alone
//   combine (partial)      completes the reduction `combiners[0]`, across warps through `buffer`
//   write (access...)      if atomic, gives an old value only to the thread that owns the element
//   shuffle (x, lane, slot)   what that lane of this warp has in that slot of x, or 0 for a slot
//                          below 0, as `shuffles[number]` plans it
//   vote (mask)            whether it holds anywhere in this warp
//   dot, mma_start (a, b, addend)   `dots[number]`; the second returns before its result is there.
//                          A promoted one may have a fourth operand, which scales its product.
//                          Beside f16, mma.sync may have a `b` of 8-bit floats, which it widens
//   mma_wait (values...)   until at most `number` are pending, which leaves those values complete
//   set_aside (sum, steps), scale_aside (factor), add_aside (sum)   see split_long_sums
//
// In shared memory. A slot is acquired, filled, awaited, read and released, in that order.
//   t = next_stage ()      the buffer's next slot; or with an operand, that stage's slot
//   acquire (t)            until its earlier readers are done
//   copy (access..., t)    starts to fill it from a tensor; the operands are a read's. With `flag`
//                          both blocks of the cluster want this tile, and each sends half to both
//   store_shared (x, t)    fills it from registers, with x's transpose if `flag`
//   wait (t)               until it is full
//   clear (keep, t)        zeroes the elements outside the mask
//   load_shared (t)        the tile, transposed if `flag`, with each row repeated `number` times
//   gather (t, row, column)   its elements there, or 0; with `flag`, t is stored transposed
//   release (t)            this warp has done with it
//   store_async (access..., t), wait_stores ()   a warp hands its rows to TMA, and waits until they
//                          have been read, or with `flag` written
//   commit_copies (), wait_copies ()   end a group of copies, and wait for all but `number` groups
//   fence ()               orders ordinary accesses before those of TMA and wgmma
//   barrier ()             of the warps that compute
//
// Between warps.
//   role { }               what the warps of `roles[number]` run
//   programs (count) { }   runs a block's programs; its argument is the program's number
//   next_program ()        moves on to another program, which may come through `buffer`
//   share (x)              one role's scalar, for all roles; becomes send (x) or receive ()
//   take_turn (), pass_turn ()   warp groups take the tensor cores in a ring, which a pass with
//                          `flag` opens
//
// A `loop` with `flag` is known to run at least once.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "codegen/cuda/schedule/instructions.hpp"
#include "codegen/cuda/schedule/layout.hpp"
#include "codegen/report.hpp"
#include "ir/kernel.hpp"

namespace kiln::codegen::cuda {

inline constexpr int usual_warps = 8;

/// An index into Grid::roles.
enum RoleNumber : std::uint8_t { consumers, loader, gatherers };

struct Role {
  std::string name;
  int warps = 0;
};

/// A slot holds a tile as panels of 128-byte rows: see `swizzled` in device/shared_memory.cuh.
struct Buffer {
  enum class Fill : std::uint8_t {
    tma,
    /// cp.async, of `vector_bytes` at a time.
    vectors,
    /// Ordinary loads and stores.
    elements,
    registers,
    /// One scalar, or the partial results of a reduction.
    words,
  };
  enum class Sync : std::uint8_t {
    /// The warps that fill it also read it, and meet at barriers.
    barrier,
    /// Each slot has two mbarriers, which say that it is full and that it is empty.
    ring,
    /// Each warp has a part to itself.
    warp,
  };

  std::string name;
  ir::Shape shape;
  DType dtype = DType::f32;
  Fill fill = Fill::registers;
  Sync sync = Sync::barrier;
  RoleNumber filler = consumers;
  int vector_bytes = 0;
  /// The slots.
  int depth = 1;
  /// What dots may read, which is no less than `shape`.
  ir::Shape padded = shape;
  bool pads_with_zeros = false;
  bool is_read_asynchronously = false;
  /// A slot is empty only once both blocks of the cluster have released theirs.
  bool is_shared_by_cluster = false;
  /// The swizzle changes after this many rows.
  int swizzle_rows = 1;
  /// Where its slots and its mbarriers start.
  int offset = 0, barriers = 0;

  [[nodiscard]] int rows() const { return padded.rows == 1 ? 1 : round_up(padded.rows, 8); }
  [[nodiscard]] int panel_columns() const { return 128 / static_cast<int>(size_of(dtype)); }
  [[nodiscard]] int panels() const { return ceil_div(padded.columns, panel_columns()); }
  [[nodiscard]] int slot_bytes() const {
    return fill == Fill::words ? shape.size() * static_cast<int>(size_of(dtype))
                               : rows() * panels() * 128;
  }
  [[nodiscard]] int bytes() const { return depth * slot_bytes(); }
  /// Whether one thread says that a ring's slot is full, as against every thread of its filler.
  [[nodiscard]] bool has_one_writer() const { return fill == Fill::tma || fill == Fill::words; }
};

/// How one dot is computed. If its layout is transposed, so is the dot: its factors have changed
/// places, and all that follows describes that product.
struct Dot {
  const DotInstruction* instruction = nullptr;
  int layout = 0;
  ir::Shape shape;
  int depth = 0;
  /// Whether each factor is the transpose of the operand.
  std::array<bool, 2> is_transposed{};
  /// Whether it waits for each short sum of the tensor cores, and adds that to its result.
  bool is_promoted = false;

  /// Whether the depth goes down the columns of that operand.
  [[nodiscard]] bool depth_runs_down(std::size_t side) const {
    return is_transposed[side] != (side == 1);
  }
  /// Whether that operand must be transposed before the instruction can take it.
  [[nodiscard]] bool must_transpose(std::size_t side) const {
    return !instruction->transposes && depth_runs_down(side);
  }
};

struct Shuffle {
  struct Source {
    int slot = 0;
    /// Whether some thread wants it from another.
    bool crosses_lanes = false;
  };

  /// For each slot of the result, the slots that any thread fills it from.
  std::vector<std::vector<Source>> sources;

  [[nodiscard]] std::size_t width() const;
};

/// An accumulator that is set aside after about so many iterations.
struct LongSum {
  ir::Shape shape;
  int layout = 0;
  int period = 0;
};

/// What the scheduler gives up, step by step, until a grid fits its shared memory.
struct Budget {
  int stages = 2;
  /// A second slot lets the next program's first tiles arrive while this one ends.
  int slots_outside_loops = 1;
  /// Whether buffers are spent on loads that end in registers, on atomic adds, and on stores.
  bool stages_all_loads = true, adds_by_tma = true, stores_by_tma = true;
};

struct Grid {
  /// Its body is the stage's: some scalars, and then the `grid`, or later the roles.
  ir::Kernel kernel;
  /// What the host works out for it.
  const ir::Block* host = nullptr;
  /// If it runs for a list: the inputs that differ between members.
  std::optional<std::vector<ir::Value>> member_inputs;
  ir::Location location;
  ir::Schedule schedule;
  GpuFeatures features;
  int most_shared_bytes = 0;
  Budget budget;

  std::vector<Role> roles;
  std::vector<Layout> layouts;
  std::vector<Buffer> buffers;
  std::vector<Dot> dots;
  std::vector<Shuffle> shuffles;
  std::vector<LongSum> long_sums;
  /// The blocks that run together.
  int cluster = 1;
  /// The blocks that share each program. The warps of its role are those of them all.
  int blocks = 1;
  int shared_bytes = 0;
  std::vector<Remark> remarks;

  /// What one program does: before warps are specialized all of it, and then the role's part.
  [[nodiscard]] ir::Block& program(RoleNumber role = consumers);
  [[nodiscard]] const ir::Block& program(RoleNumber role = consumers) const;

  [[nodiscard]] int warps() const { return roles[consumers].warps; }
  [[nodiscard]] int groups() const { return warps() / 4; }
  [[nodiscard]] bool has_producer() const { return roles.size() > 1; }
  [[nodiscard]] bool is_persistent() const { return has_producer() && schedule.persistent; }
  /// Whether one block runs programs of several members.
  [[nodiscard]] bool crosses_members() const { return is_persistent() && member_inputs; }
  [[nodiscard]] bool is_balanced() const { return is_persistent() && schedule.balanced == true; }
  /// Of one block. The producers have a warp group to themselves.
  [[nodiscard]] int threads() const { return 32 * warps() / blocks + (has_producer() ? 128 : 0); }
  /// As the schedule asks, unless that leaves a thread fewer than 64 registers.
  [[nodiscard]] int occupancy() const;
  /// What each thread starts with, if there are producers.
  [[nodiscard]] int even_registers() const { return 512 / ((groups() + 1) * occupancy()) / 8 * 8; }
  /// Those of the buffers that can share no memory, as far as is known before they are allocated.
  [[nodiscard]] int lasting_bytes() const;
  /// The warps that must release a slot of the ring.
  [[nodiscard]] int readers_of(const Buffer& ring) const;

  [[nodiscard]] ir::Storage storage(ir::Value value) const { return kernel.values[value].storage; }
  [[nodiscard]] bool is_in_registers(ir::Value value) const {
    return storage(value) == ir::Storage::registers || storage(value) == ir::Storage::packed;
  }
  [[nodiscard]] bool is_in_mma_layout(ir::Value value) const {
    return is_in_registers(value) && layout_of(value).is_mma();
  }
  [[nodiscard]] const Layout& layout_of(ir::Value value) const {
    return layouts[kernel.values[value].home];
  }
  [[nodiscard]] Buffer& buffer_of(ir::Value tile) { return buffers[kernel.values[tile].home]; }
  [[nodiscard]] const Buffer& buffer_of(ir::Value tile) const {
    return buffers[kernel.values[tile].home];
  }
  [[nodiscard]] const Dot& dot_of(const ir::Op& op) const { return dots[op.attributes.number]; }
  [[nodiscard]] bool is_async_dot(const ir::Op& op) const;
  /// Whether other work can go on while it is pending.
  [[nodiscard]] bool can_overlap(const ir::Op& op) const {
    return is_async_dot(op) && !dot_of(op).is_promoted;
  }
  [[nodiscard]] bool has_async_dots() const;
  /// Whether an atomic write is a sum of f32 that gives no old values.
  [[nodiscard]] bool only_adds_f32(const ir::Op& write) const;
  /// Whether an atomic write can add several elements at once.
  [[nodiscard]] bool can_add_vectors(const ir::Op& write) const;
  /// Whether an access to unaligned rows can move aligned vectors, and shift them between lanes.
  [[nodiscard]] bool can_realign(const ir::Op& access) const;
  /// Whether that is worth a layout of its own.
  [[nodiscard]] bool wants_realigning(const ir::Op& access) const;
  /// The registers that each thread needs for the value, if it is in registers.
  [[nodiscard]] int slots(ir::Value value) const;
  /// The shape that an operation on tiles goes over.
  [[nodiscard]] ir::Shape extent_of(const ir::Op& op) const;

  int add(const Layout& layout);
  int add(Buffer buffer);
  /// Once for each location and message.
  void remark(ir::Location where, std::string message, std::string note = {},
              bool is_warning = false);
};

/// The layout in which the dot can take its left operand from registers, if there is one.
std::optional<Layout> left_layout(const Grid& grid, const Dot& dot);

inline bool is_dot(const ir::Op& op) {
  return op.code == ir::Opcode::dot || op.code == ir::Opcode::mma_start;
}

}  // namespace kiln::codegen::cuda
