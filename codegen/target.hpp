#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace kiln::codegen {

/// What a binary runs on: a level of x86-64, never a CPU model, or one GPU architecture.
struct Target {
  enum class Kind : std::uint8_t { cpu, cuda };

  /// x86-64-v4-amx, which adds AMX-TILE, AMX-BF16 and AVX512-BF16 to x86-64-v4.
  static constexpr int amx_level = 5;

  Kind kind = Kind::cpu;
  /// 3 for x86-64-v3, 86 for sm_86.
  int level = 2;

  /// Takes what name() gives, "cpu" for this machine's level, and "sm_90" for sm_90a.
  /// Throws ArgumentError, listing the choices.
  static Target parse(std::string_view name);
  /// The highest level that the processor and the operating system both support. It drops to
  /// x86-64-v4 once request_amx() has failed. Throws DeviceError below x86-64-v2.
  static Target host_cpu();
  static constexpr Target for_gpu(int major, int minor) { return {Kind::cuda, major * 10 + minor}; }

  /// Such as "x86-64-v3", "sm_86" or "sm_90a".
  [[nodiscard]] std::string name() const;
  /// 90 for sm_90a; 0 for a CPU.
  [[nodiscard]] int sm() const { return kind == Kind::cuda ? level : 0; }
  [[nodiscard]] bool has_amx() const { return kind == Kind::cpu && level >= amx_level; }
  /// The width of a CPU's vector registers, or of a GPU thread's widest load.
  [[nodiscard]] int vector_bits() const;
  /// Whether this machine's CPU can execute the target's code. False for every GPU.
  [[nodiscard]] bool runs_on_host() const;
  /// The bytes of shared memory that one block may ask for; 0 for a CPU.
  [[nodiscard]] std::size_t max_shared_memory() const;

  friend auto operator<=>(const Target&, const Target&) = default;
};

/// Asks Linux, once, to let this process use AMX, and says whether it may. That enlarges every
/// signal frame of the process for good, so call it only for code that is about to use AMX.
[[nodiscard]] bool request_amx();

}  // namespace kiln::codegen
