#include "codegen/target.hpp"

#include <cpuid.h>
#include <fmt/format.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"

namespace kiln::codegen {
namespace {

struct Architecture {
  int sm;
  std::size_t shared_kib;
};

constexpr std::array<Architecture, 12> architectures{{
    {75, 64},
    {80, 163},
    {86, 99},
    {87, 163},
    {88, 99},
    {89, 99},
    {90, 227},
    {100, 227},
    {103, 227},
    {110, 227},
    {120, 99},
    {121, 99},
}};

constexpr std::size_t shared_kib_of_any_gpu = 48;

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
  throw ArgumentError(
      fmt::format("unknown target '{}'; choose one of {}", detail::printable(name), choices));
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

std::size_t Target::max_shared_memory() const {
  if (kind == Kind::cpu) return 0;
  for (const Architecture& gpu : architectures) {
    if (gpu.sm == level) return gpu.shared_kib * 1024;
  }
  return shared_kib_of_any_gpu * 1024;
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
