#include "codegen/target.hpp"

#include <cpuid.h>
#include <fmt/format.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <vector>

#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"

namespace kiln::codegen {
namespace {

enum GpuTrait : unsigned {
  tile_instructions = 1U << 0,
  /// TMA, wgmma and clusters. Later GPUs have some of them, in forms that Kiln does not use.
  hopper_instructions = 1U << 1,
  /// stmatrix, vector atomics and programmatic dependent launch.
  sm_90_instructions = 1U << 2,
  system_on_chip = 1U << 3,
};

constexpr unsigned traits_since_sm_90 = tile_instructions | sm_90_instructions;

struct Architecture {
  int sm;
  /// For each multiprocessor.
  int threads, blocks, shared_kib;
  unsigned traits;
};

constexpr auto architectures = std::to_array<Architecture>({
    {75, 1024, 16, 64, 0},
    {80, 2048, 32, 164, tile_instructions},
    {86, 1536, 16, 100, tile_instructions},
    {87, 1536, 16, 164, tile_instructions | system_on_chip},
    {88, 1536, 16, 100, tile_instructions | system_on_chip},
    {89, 1536, 24, 100, tile_instructions},
    {90, 2048, 32, 228, traits_since_sm_90 | hopper_instructions},
    {100, 2048, 32, 228, traits_since_sm_90},
    {103, 2048, 32, 228, traits_since_sm_90},
    {110, 1536, 24, 228, traits_since_sm_90},
    {120, 1536, 24, 100, traits_since_sm_90},
    {121, 1536, 24, 100, traits_since_sm_90},
});

bool is_in_table(int sm) { return std::ranges::count(architectures, sm, &Architecture::sm) > 0; }

Architecture architecture_of(int sm) {
  if (is_in_table(sm)) return *std::ranges::find(architectures, sm, &Architecture::sm);
  if (sm < 80) return architectures.front();
  const auto is_of_generation = [&](const Architecture& gpu) { return gpu.sm / 10 == sm / 10; };
  const bool is_known_generation = std::ranges::any_of(architectures, is_of_generation);
  Architecture least{sm, INT_MAX, INT_MAX, INT_MAX,
                     sm >= 90 ? traits_since_sm_90 : tile_instructions};
  for (const Architecture& gpu : architectures) {
    if (is_known_generation ? !is_of_generation(gpu) : gpu.sm < 80) continue;
    least.threads = std::min(least.threads, gpu.threads);
    least.blocks = std::min(least.blocks, gpu.blocks);
    least.shared_kib = std::min(least.shared_kib, gpu.shared_kib);
  }
  return least;
}

struct CpuidLeaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit CpuidLeaf(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/// The registers that the operating system saves when it switches threads.
unsigned saved_register_state() {
  unsigned low = 0;
  unsigned high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// The headers of older systems and compilers lack these names.
constexpr long arch_get_xcomp_supp = 0x1021, arch_req_xcomp_perm = 0x1023;
constexpr long xfeature_tile_data = 18;
constexpr unsigned amx_bf16_bit = 1U << 22, amx_tile_bit = 1U << 24, avx512_bf16_bit = 1U << 5;

bool offers_amx() {
  std::uint64_t features = 0;
  return has_all(CpuidLeaf(7).edx, amx_tile_bit | amx_bf16_bit) &&
         has_all(CpuidLeaf(7, 1).eax, avx512_bf16_bit) &&
         syscall(SYS_arch_prctl, arch_get_xcomp_supp, &features) == 0 &&
         (features >> xfeature_tile_data & 1) != 0;
}

int detect_level() {
  constexpr unsigned ymm_state = 0x06;
  constexpr unsigned zmm_state = 0xe6;
  const unsigned basic = CpuidLeaf(1).ecx;
  const unsigned structured = CpuidLeaf(7).ebx;
  const unsigned extended = CpuidLeaf(0x80000001).ecx;

  const bool v2 = has_all(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT |
                                     bit_CMPXCHG16B) &&
                  has_all(extended, bit_LAHF_LM);
  const bool v3 = v2 && has_all(basic, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) &&
                  has_all(structured, bit_AVX2 | bit_BMI | bit_BMI2) &&
                  has_all(extended, bit_LZCNT) && has_all(saved_register_state(), ymm_state);
  const bool v4 =
      v3 && has_all(saved_register_state(), zmm_state) &&
      has_all(structured, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL);
  return 1 + int{v2} + int{v3} + int{v4} + int{v4 && offers_amx()};
}

std::atomic<int>& host_level() {
  // cpuid traps to the hypervisor in a virtual machine, which takes microseconds.
  static std::atomic<int> level = detect_level();
  return level;
}

}  // namespace

GpuFeatures features_of(int sm) {
  const Architecture gpu = architecture_of(sm);
  const auto has = [&](GpuTrait trait) { return (gpu.traits & trait) != 0; };
  // Since sm_80 the driver keeps 1 KiB of each block's shared memory.
  const int reserved_kib = sm >= 80 ? 1 : 0;
  return {.has_tiles = has(tile_instructions),
          .has_tma = has(hopper_instructions),
          .has_wgmma = has(hopper_instructions),
          .has_clusters = has(hopper_instructions),
          .has_stmatrix = has(sm_90_instructions),
          .has_vector_atomics = has(sm_90_instructions),
          .has_dependent_launch = has(sm_90_instructions),
          .is_system_on_chip = has(system_on_chip),
          .registers_per_processor = 1 << 16,
          .threads_per_processor = gpu.threads,
          .blocks_per_processor = gpu.blocks,
          .shared_bytes_per_processor = gpu.shared_kib << 10,
          .shared_bytes_per_block = (gpu.shared_kib - reserved_kib) << 10};
}

Target Target::parse(std::string_view name) {
  if (name == "cpu") return host_cpu();
  if (name == "sm_90") return for_gpu(9, 0);

  std::vector<Target> known{{Kind::cpu, 2}, {Kind::cpu, 3}, {Kind::cpu, 4}, {Kind::cpu, amx_level}};
  for (const Architecture& gpu : architectures) known.push_back({Kind::cuda, gpu.sm});
  std::string choices = "cpu";
  for (const Target& target : known) {
    if (target.name() == name) return target;
    choices += ", " + target.name();
  }
  for (Target later = for_gpu(10, 0); later.level < 1000; ++later.level) {
    if (later.name() == name) return later;
  }
  throw ArgumentError(fmt::format("unknown target '{}'; choose one of {}, or a later GPU",
                                  detail::printable(name), choices));
}

Target Target::for_gpu(int major, int minor, int shared_bytes) {
  const int sm = major * 10 + minor;
  return {Kind::cuda, sm, is_in_table(sm) ? 0 : shared_bytes};
}

Target Target::host_cpu() {
  if (host_level() < 2) {
    throw DeviceError(
        "this CPU is below x86-64-v2 (SSE4.2), the oldest level that Kiln compiles for; in a "
        "virtual machine, choose the host's CPU model");
  }
  return {Kind::cpu, host_level()};
}

std::string Target::name() const {
  if (has_amx()) return "x86-64-v4-amx";
  if (kind == Kind::cpu) return fmt::format("x86-64-v{}", level);
  // Hopper's tensor-core instructions exist only under the suffix, and every 9.0 device runs it.
  return fmt::format("sm_{}{}", level, level == 90 ? "a" : "");
}

int Target::vector_bits() const { return kind == Kind::cpu ? 32 << std::min(level, 4) : 128; }

bool Target::runs_on_host() const { return kind == Kind::cpu && level <= host_level(); }

GpuFeatures Target::features() const {
  if (kind == Kind::cpu) return {};
  GpuFeatures gpu = features_of(level);
  if (reported_shared_bytes > 0) {
    gpu.shared_bytes_per_processor += reported_shared_bytes - gpu.shared_bytes_per_block;
    gpu.shared_bytes_per_block = reported_shared_bytes;
  }
  return gpu;
}

bool Target::runs_binaries_of(const Target& built) const {
  if (built.features().is_system_on_chip) return built == *this;
  // A cubin runs on the later minor versions of its major one.
  return built.kind == kind && built.level <= level && built.sm() / 10 == sm() / 10;
}

bool Target::runs_source_of(const Target& model) const {
  return model.kind == kind && model.level <= level &&
         (!model.features().has_wgmma || features().has_wgmma);
}

bool request_amx() {
  static const bool is_granted = [] {
    if (host_level() < Target::amx_level) return false;
    if (syscall(SYS_arch_prctl, arch_req_xcomp_perm, xfeature_tile_data) == 0) return true;
    host_level() = Target::amx_level - 1;
    return false;
  }();
  return is_granted;
}

}  // namespace kiln::codegen
