// How to run a binary: what the host computes, and what each launch is given. It is stored beside
// the binary, so a cache hit runs no pass.
//
// For each member of a call the runtime builds a record of 8-byte words: first `computed`, then
// `inputs`. Launches and scratch tensors name their values by position in that record.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/host_program.hpp"
#include "ir/program.hpp"

namespace kiln::codegen {

/// A position in a member's record.
using Word = std::uint32_t;

struct ScratchPlan {
  Word address = 0;
  DType dtype = DType::boolean;
  std::vector<Word> extents;
  /// The numbers of the first and the last stage that use it.
  int first = 0, last = 0;
};

struct TotalPlan {
  ir::Opcode combiner = ir::Opcode::add;
  DType dtype = DType::boolean;
};

/// A TMA descriptor, swizzled by 128 bytes. Elements of any dtype can be loaded and stored, but
/// only f32 can be added to. The innermost axis comes first. Scratch is dense, and has no
/// `strides`.
struct TensorMapPlan {
  Word address = 0;
  DType dtype = DType::f16;
  std::vector<Word> extents, strides;
  std::vector<std::uint32_t> box;
  bool is_read = false;
};

struct Launch {
  std::string function;
  /// See ir::Stage.
  int number = 0;
  std::vector<Word> shared, member;

  /// A parallel stage works through `count` items, `chunk` of them to a block or a task.
  Word count = 0;
  std::int64_t chunk = 0;
  int words_per_chunk = 0;
  /// For a scalar stage: what it joins, and where it finds it.
  std::vector<TotalPlan> totals;
  Word partials = 0, partial_count = 0;

  /// On a GPU: threads to a block, and members to a launch of a list.
  int threads = 0;
  int capacity = 0;
  /// The shared memory of a block, or the private memory of a CPU task.
  std::int64_t local_bytes = 0;
  /// They come first in the parameter. In a list, each is an array of `capacity`.
  std::vector<TensorMapPlan> maps;
  /// The blocks of a cluster. The launch's blocks are rounded up to a multiple of it, so some may
  /// find no item.
  int cluster_size = 1;
  /// The blocks that share each item: one, or a whole cluster.
  int blocks_of_item = 1;
  /// Whether it takes only the blocks that the GPU holds at once, and each loops over the items.
  bool is_persistent = false;
  /// The blocks that one processor holds at once. It is known when the binary has been built.
  int occupancy = 1;
  /// Whether the last of `member` is the address of a u32 that is 0 at the start of the call. A
  /// launch uses that of its first member.
  bool has_counter = false;
  /// Whether it waits for the stream's earlier kernel itself, and so may start before that ends.
  bool starts_early = false;

  /// Its `require`s, whose messages name the kernel. Their `values` come from a Failure.
  std::vector<Requirement> checks;
  /// On a GPU: whether a Checking follows `maps` in the parameter.
  bool takes_checking = false;
  /// Whether one member's work here matters to the others: it joins their totals, checks, or writes
  /// a tensor that they share.
  bool spans_list = false;

  [[nodiscard]] bool is_parallel() const { return number % 2 == 1; }
};

struct Plan {
  HostProgram host;
  /// Registers of the host program.
  std::vector<ir::Value> computed;
  std::vector<ir::Input> inputs;
  std::vector<ScratchPlan> scratch;
  int slots = 0;
  std::vector<Launch> launches;
  /// Whether the process needs request_amx() to run it.
  bool uses_amx = false;

  [[nodiscard]] std::size_t record_size() const { return computed.size() + inputs.size(); }
};

/// One launch for each stage. The back end fills in their geometry.
Plan make_plan(const ir::Program& program);

/// Gives the launch of a repeated stage the function and the geometry of the original's.
void repeat_launch(const Launch& original, Launch& launch);

/// A key names the build of Kiln that made its plan, so these bytes need no version of their own.
std::string serialize(const Plan& plan);
/// Throws Error if the bytes end early.
Plan deserialize(std::string_view bytes);

}  // namespace kiln::codegen
