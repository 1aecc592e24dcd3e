// How a grid is laid on a GPU. No setting changes what the grid computes, beyond rounding.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace kiln::ir {

enum class Knob : std::uint8_t {
  warps,
  stages,
  occupancy,
  blocks,
  overlap,
  ping_pong,
  persistent,
  balanced,
  left_in_registers,
  multicast
};

inline constexpr std::array<std::string_view, 10> knob_names{
    "warps",      "stages",   "occupancy",         "blocks",   "overlap", "ping_pong",
    "persistent", "balanced", "left_in_registers", "multicast"};

constexpr std::string_view name_of(Knob knob) { return knob_names[static_cast<std::size_t>(knob)]; }
constexpr bool is_flag(Knob knob) { return knob > Knob::blocks; }

/// In a cluster that every GPU with clusters can launch.
inline constexpr int most_blocks = 8;
inline constexpr std::int64_t most_programs = (std::int64_t{1} << 30);
inline constexpr std::string_view too_many_programs = "a grid has more than 2^30 programs";

struct Schedule {
  /// The warps that share a program's tiles, in each of its blocks. 0 leaves it to the compiler.
  int warps = 0;
  /// The most tiles of a loop's load that are in shared memory at once, or likewise 0.
  int stages = 0;
  /// The blocks that should fit one processor, and so share its registers and shared memory.
  int occupancy = 1;

  // The rest apply to sm_90a alone.
  /// The blocks of a cluster that share a program without dots, or likewise 0.
  int blocks = 0;
  /// A loop's last dot runs one round late, beside the next round's arithmetic.
  bool overlap = true;
  /// Warp groups take turns at the tensor cores.
  bool ping_pong = true;
  /// A block runs program after program, and loads for the next while it finishes one.
  bool persistent = true;
  /// And takes each from a counter, which evens out programs of unequal length. Unless it is set,
  /// the compiler chooses.
  std::optional<bool> balanced;
  /// A dot's left operand that a loop uses again and again is kept in registers.
  bool left_in_registers = false;
  /// Blocks run in pairs, which fetch a tile once if both need it.
  bool multicast = false;

  friend bool operator==(const Schedule&, const Schedule&) = default;
};

}  // namespace kiln::ir
