#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace kiln::codegen {

/// What a GPU architecture can do, and what one of its multiprocessors holds.
struct GpuFeatures {
  /// cp.async, ldmatrix and mma.sync on 16-bit floats, which every grid needs.
  bool has_tiles = false;
  bool has_tma = false, has_wgmma = false, has_clusters = false;
  bool has_stmatrix = false, has_vector_atomics = false, has_dependent_launch = false;
  /// Its binaries run on no other GPU.
  bool is_system_on_chip = false;
  int registers_per_processor = 0, threads_per_processor = 0, blocks_per_processor = 0;
  int shared_bytes_per_processor = 0;
  /// The most that one block may ask for.
  int shared_bytes_per_block = 0;
};

/// For 90 and the like. A GPU that the table lacks gets the least of its generation's limits, or of
/// any since sm_80.
GpuFeatures features_of(int sm);

/// What a binary runs on: a level of x86-64, never a CPU model, or one GPU architecture.
struct Target {
  enum class Kind : std::uint8_t { cpu, cuda };

  /// x86-64-v4-amx, which adds AMX-TILE, AMX-BF16 and AVX512-BF16 to x86-64-v4.
  static constexpr int amx_level = 5;

  Kind kind = Kind::cpu;
  /// 3 for x86-64-v3, 86 for sm_86.
  int level = 2;
  /// The driver's limit on a block's shared memory, for a GPU that Kiln's table lacks; or else 0.
  int reported_shared_bytes = 0;

  /// Takes what name() gives, "cpu" for this machine's level, and "sm_90" for sm_90a.
  /// Throws ArgumentError, listing the choices.
  static Target parse(std::string_view name);
  /// The highest level that the processor and the operating system both support. It drops to
  /// x86-64-v4 once request_amx() has failed. Throws DeviceError below x86-64-v2.
  static Target host_cpu();
  /// The level that every supported CPU runs. It has no FMA, and so is much slower than the rest.
  static constexpr Target baseline_cpu() { return {Kind::cpu, 2}; }
  /// `shared_bytes` is the driver's limit, or 0 with no device at hand.
  static Target for_gpu(int major, int minor, int shared_bytes = 0);

  /// Such as "x86-64-v3", "sm_86" or "sm_90a".
  [[nodiscard]] std::string name() const;
  /// 90 for sm_90a; 0 for a CPU.
  [[nodiscard]] int sm() const { return kind == Kind::cuda ? level : 0; }
  [[nodiscard]] bool has_amx() const { return kind == Kind::cpu && level >= amx_level; }
  /// The width of a CPU's vector registers, or of a GPU thread's widest load.
  [[nodiscard]] int vector_bits() const;
  /// Whether this machine's CPU can execute the target's code. False for every GPU.
  [[nodiscard]] bool runs_on_host() const;
  /// Whether its devices have memory apart from the host's, and run while the host goes on.
  [[nodiscard]] bool has_own_memory() const { return kind != Kind::cpu; }
  /// With the driver's limit on shared memory, for a GPU that the table lacks. A CPU has none.
  [[nodiscard]] GpuFeatures features() const;
  /// The bytes of shared memory that one block may ask for; 0 for a CPU.
  [[nodiscard]] std::size_t max_shared_memory() const { return features().shared_bytes_per_block; }
  /// Whether binaries for `built` run here. A GPU may still lack the shared memory.
  [[nodiscard]] bool runs_binaries_of(const Target& built) const;
  /// Whether source that was generated for `model` can be compiled for this target.
  [[nodiscard]] bool runs_source_of(const Target& model) const;

  friend auto operator<=>(const Target&, const Target&) = default;
};

/// Asks Linux, once, to let this process use AMX, and says whether it may. That enlarges every
/// signal frame of the process for good, so call it only for code that is about to use AMX.
[[nodiscard]] bool request_amx();

}  // namespace kiln::codegen
