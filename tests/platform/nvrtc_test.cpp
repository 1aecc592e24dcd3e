#include "codegen/cuda/nvrtc.hpp"

#include <sys/resource.h>

#include <future>
#include <vector>

#include "kiln/error.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::nvrtc_test {
namespace {

using codegen::Nvrtc;
using codegen::resources_in;
using codegen::Target;

constexpr const char* multiply_add = R"(
  extern "C" __global__ void kernel(float* x, float a, float b) {
    __shared__ float staged[64];
    staged[threadIdx.x] = x[threadIdx.x] * a + b;
    __syncthreads();
    x[threadIdx.x] = staged[63 - threadIdx.x];
  })";

Nvrtc::Output compile(const char* source, int sm = 86) {
  return Nvrtc::open({}, 0).compile(source, Target::for_gpu(sm / 10, sm % 10), true);
}

}  // namespace

TEST_CASE("NVRTC makes a cubin with no contraction, and leaves the stack limit alone") {
  rlimit before{};
  rlimit after{};
  getrlimit(RLIMIT_STACK, &before);
  const Nvrtc::Output output = compile(multiply_add, 90);
  getrlimit(RLIMIT_STACK, &after);
  CHECK(output.cubin.starts_with("\177ELF"));
  CHECK_THAT(output.ptx, contains(".target sm_90a") && contains("mul.rn.f32") && !contains("fma."));
  CHECK(after.rlim_cur == before.rlim_cur);
}

TEST_CASE("threads compile one source at once, and each gets ptxas's report") {
  auto other = std::async(std::launch::async, [] { return compile(multiply_add); });
  for (const Nvrtc::Output& output : {compile(multiply_add), other.get()}) {
    CHECK(resources_in(output.log).at("kernel").registers > 0);
    CHECK(resources_in(output.log).at("kernel").static_shared_bytes == 256);
  }
}

TEST_CASE("a compile error keeps NVRTC's log") {
  CHECK_THAT(message_of<CompileError>([] { compile("\n__global__ void k() { missing(); }"); }),
             contains("kernel.cu(2)") && contains("\"missing\" is undefined"));
}

TEST_CASE("a GPU that is too old for Kiln, or too new for NVRTC, is named") {
  CHECK_THAT(message_of<CompileError>([] { compile("", 61); }),
             contains("sm_61") && contains("sm_75 (Turing) or later"));
  CHECK_THAT(message_of<CompileError>([] { compile("", 990); }),
             contains("does not know sm_990") && contains("KILN_LIBNVRTC"));
}

TEST_CASE("each kernel of a log has its own resources") {
  const auto kernels = resources_in(
      "ptxas info    : (C7511) Potential Performance Loss: too few registers in function 'b'\n"
      "ptxas info    : 0 bytes gmem\n"
      "ptxas info    : Compiling entry function 'a' for 'sm_90a'\n"
      "    24 bytes stack frame, 20 bytes spill stores, 36 bytes spill loads\n"
      "ptxas info    : Used 168 registers, used 1 barriers, 128 bytes smem\n"
      "ptxas info    : Compiling entry function 'b' for 'sm_90a'\n"
      "    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n"
      "ptxas info    : Used 32 registers, 4096 bytes smem, 368 bytes cmem[0]\n");
  const auto figures = [&](const char* name) {
    const codegen::Resources& of = kernels.at(name);
    return std::vector{of.registers, of.spill_bytes, of.stack_bytes, of.static_shared_bytes};
  };
  CHECK(figures("a") == std::vector{168, 20, 24, 128});
  CHECK(figures("b") == std::vector{32, 0, 0, 4096});
  CHECK(kernels.at("a").serialization.empty());
  CHECK(kernels.at("b").serialization ==
        "Potential Performance Loss: too few registers in function 'b'");
}

TEST_CASE("a serialization that names no kernel counts for all of them") {
  const auto kernels = resources_in(
      "(C7517) warpgroup.wait is injected in around line 9\n"
      "Compiling entry function 'a'\nCompiling entry function 'b'\n");
  CHECK_THAT(kernels.at("a").serialization, contains("is injected"));
  CHECK_THAT(kernels.at("b").serialization, contains("is injected"));
}

TEST_CASE("occupancy is bound by the scarcest of registers, threads, blocks and shared memory") {
  const auto blocks = [](int sm, int registers, int threads, int shared_bytes) {
    return occupancy_of({.registers = registers}, threads, shared_bytes, codegen::features_of(sm));
  };
  CHECK(blocks(90, 168, 384, 0) == 1);
  CHECK(blocks(90, 128, 256, 0) == 2);
  CHECK(blocks(90, 129, 256, 0) == 1);
  // A scheduler's registers serve 6 such warps, though all of them together would serve 25.
  CHECK(blocks(90, 80, 160, 0) == 4);
  CHECK(blocks(90, 32, 256, 0) == 8);
  CHECK(blocks(86, 32, 256, 0) == 6);
  CHECK(blocks(86, 32, 32, 0) == 16);
  CHECK(blocks(90, 32, 128, 113 << 10) == 2);
  CHECK(blocks(90, 32, 128, (113 << 10) + 1) == 1);
  CHECK(blocks(90, 32, 128, 227 << 10) == 1);
}

}  // namespace kiln::test::nvrtc_test
