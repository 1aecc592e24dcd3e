#include "codegen/target.hpp"

#include <fstream>
#include <string>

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
  CHECK(Target::for_gpu(15, 0).max_shared_memory() == 49152);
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
