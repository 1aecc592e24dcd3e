#include "codegen/cuda/nvrtc.hpp"

#include <sys/resource.h>

#include <future>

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
    CHECK(resources_in(output.log).registers > 0);
    CHECK(resources_in(output.log).shared_bytes == 256);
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

TEST_CASE("resources are the largest over a log's kernels") {
  const codegen::Resources resources = resources_in(
      "ptxas info    : 0 bytes gmem\n"
      "    24 bytes stack frame, 20 bytes spill stores, 36 bytes spill loads\n"
      "ptxas info    : Used 168 registers, used 1 barriers, 128 bytes smem\n"
      "    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n"
      "ptxas info    : Used 32 registers, 4096 bytes smem, 368 bytes cmem[0]\n");
  CHECK(resources.registers == 168);
  CHECK(resources.spill_bytes == 20);
  CHECK(resources.shared_bytes == 4096);
  CHECK_FALSE(resources.serialized);
  CHECK(resources_in("(C7511) Potential Performance Loss: too few registers").serialized);
  CHECK(resources_in("(C7517) warpgroup.wait is injected in around line 9").serialized);
}

}  // namespace kiln::test::nvrtc_test
