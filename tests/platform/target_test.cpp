#include "codegen/target.hpp"

#include <fstream>
#include <string>
#include <utility>

#include "kiln/error.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::target_test {

using codegen::Target;

TEST_CASE("a target's name parses back to it") {
  const std::string name = GENERATE("x86-64-v2", "x86-64-v3", "x86-64-v4", "x86-64-v4-amx", "sm_75",
                                    "sm_86", "sm_90a", "sm_121");
  CHECK(Target::parse(name).name() == name);
}

TEST_CASE("precompiling for sm_90 gives the target that the JIT picks on Hopper") {
  CHECK(Target::parse("sm_90") == Target::for_gpu(9, 0));
  CHECK(Target::for_gpu(9, 0).name() == "sm_90a");
  CHECK(Target::for_gpu(12, 0).sm() == 120);
}

TEST_CASE("an unknown target is refused with the choices") {
  const auto message = message_of<ArgumentError>([] { Target::parse("sm_70\x1b"); });
  CHECK_THAT(message, contains("'sm_70\\x1b'") && contains("cpu, x86-64-v2") && contains("sm_90a"));
}

TEST_CASE("targets know their vectors and shared memory") {
  CHECK(Target::parse("x86-64-v2").vector_bits() == 128);
  CHECK(Target::parse("x86-64-v4").vector_bits() == 512);
  CHECK(Target::parse("x86-64-v4-amx").vector_bits() == 512);
  CHECK(Target::parse("sm_86").max_shared_memory() == 101376);
  CHECK(Target::parse("sm_90").max_shared_memory() == 232448);
  CHECK(Target::parse("sm_150").max_shared_memory() == 101376);
  CHECK(Target::parse("sm_107").max_shared_memory() == 232448);
  CHECK(Target::for_gpu(15, 0, 300 << 10).max_shared_memory() == 300 << 10);
}

TEST_CASE("a GPU's features follow from its architecture, also for one that Kiln does not know") {
  const int sm = GENERATE(75, 80, 86, 89, 90, 100, 107, 120, 150);
  const codegen::GpuFeatures gpu = codegen::features_of(sm);
  CHECK(gpu.has_tiles == (sm >= 80));
  for (const bool has : {gpu.has_tma, gpu.has_wgmma, gpu.has_clusters}) CHECK(has == (sm == 90));
  for (const bool has : {gpu.has_stmatrix, gpu.has_vector_atomics, gpu.has_dependent_launch})
    CHECK(has == (sm >= 90));
  CHECK(gpu.registers_per_processor == 65536);
  CHECK(gpu.shared_bytes_per_processor == gpu.shared_bytes_per_block + (sm >= 80 ? 1024 : 0));
  CHECK(Target::for_gpu(15, 0, 300 << 10).features().shared_bytes_per_processor == 301 << 10);
}

TEST_CASE("a target runs the binaries and the source of some earlier ones") {
  const auto runs = [](const char* device, const char* built) {
    return std::pair(Target::parse(device).runs_binaries_of(Target::parse(built)),
                     Target::parse(device).runs_source_of(Target::parse(built)));
  };
  CHECK(runs("sm_89", "sm_80") == std::pair(true, true));
  CHECK(runs("sm_89", "sm_87") == std::pair(false, true));
  CHECK(runs("sm_90", "sm_80") == std::pair(false, true));
  CHECK(runs("sm_100", "sm_90") == std::pair(false, false));
  CHECK(runs("sm_80", "sm_86") == std::pair(false, false));
  CHECK(runs("x86-64-v4", "x86-64-v3") == std::pair(true, true));
  CHECK(runs("sm_80", "x86-64-v3") == std::pair(false, false));
}

TEST_CASE("the host's level agrees with the features that Linux reports") {
  std::ifstream info("/proc/cpuinfo");
  std::string flags;
  while (std::getline(info, flags) && !flags.starts_with("flags")) {
  }
  const auto has = [&](const std::string& flag) {
    return (flags + " ").find(" " + flag + " ") != std::string::npos;
  };
  int level = has("avx512vl") && has("avx512bw") ? 4 : has("avx2") && has("fma") ? 3 : 2;
  // A sandbox may list the processor's AMX, and still not let a process have it.
  if (codegen::request_amx()) {
    CHECK((has("amx_tile") && has("amx_bf16") && has("avx512_bf16")));
    level = Target::amx_level;
  }
  CHECK(Target::parse("cpu") == Target{Target::Kind::cpu, level});
  CHECK(Target::host_cpu().runs_on_host());
  CHECK_FALSE(Target{Target::Kind::cpu, level + 1}.runs_on_host());
  CHECK_FALSE(Target::parse("sm_80").runs_on_host());
}

}  // namespace kiln::test::target_test
