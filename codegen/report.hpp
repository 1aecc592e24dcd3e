// What the compiler can tell a kernel's author about each grid.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/source.hpp"

namespace kiln::codegen {

/// A fast path that was missed: its cause, and in `note` a way out.
struct Remark {
  ir::Location location;
  std::string message, note;
  /// Whether it costs so much that a call says it unasked.
  bool is_warning = false;
};

/// What one function of a GPU binary takes, as its assembler reports it.
struct Resources {
  /// For each thread.
  int registers = 0;
  /// The bytes that a thread stores to make room in registers.
  int spill_bytes = 0;
  int stack_bytes = 0;
  int static_shared_bytes = 0;
  /// Why asynchronous MMAs are not overlapped, in the assembler's words, or else empty.
  std::string serialization;
  /// The blocks that one processor holds at once.
  int occupancy = 0;

  /// A few spilled words stay in the L1 cache, and often lie outside the inner loop.
  [[nodiscard]] bool spills_heavily() const { return spill_bytes >= 256; }
};

struct GridReport {
  std::string function;
  ir::Location location;
  /// Such as "TMA and wgmma", "cp.async and mma.sync" or "CPU".
  std::string back_end;
  /// One line each, written by the back end.
  std::vector<std::string> layouts, dots, buffers, roles;
  int stages = 0, threads = 0, shared_bytes = 0;
  std::vector<Remark> remarks;
  /// Known once a GPU's binary is built.
  std::optional<Resources> resources;
};

/// Also adds the remarks that they call for.
void add_resources(GridReport& grid, const Resources& resources);

/// The place, a `severity` such as "remark: ", the message, the source line and the note.
std::string to_text(const Remark& remark, std::string_view severity);

}  // namespace kiln::codegen
