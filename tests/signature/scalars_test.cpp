#include "tests/signature/fixture.hpp"
#include "tests/support/mock_gpu.hpp"

namespace kiln::test::scalars_test {
namespace {

TEST_CASE_METHOD(Host, "a real scalar of any host type shares one binary") {
  const Tensor p = f32({4});
  const Tensor g = f32({4});
  const Tensor m = f32({4});
  first_of<float>(g) = 1;
  std::uint16_t half_of_one = 0x3800;
  std::int8_t two = 2;
  const Tensor half(&half_of_one, DType::f16, {});
  const Tensor small(&two, DType::i8, {});
  for (const auto& [lr, step] : std::vector<std::pair<Value, float>>{{1e-4, 1e-4F},
                                                                     {1e-4F, 1e-4F},
                                                                     {0, 0},
                                                                     {3U, 3},
                                                                     {0.25L, 0.25},
                                                                     {half, 0.5},
                                                                     {small, 2}}) {
    first_of<float>(p) = 0;
    lion({p, g, m, lr});
    CHECK(first_of<float>(p) == -step);
  }
  CHECK(runtime.stats().compiles == 1);
}

TEST_CASE_METHOD(Host, "a flag is a bool, 0 or 1, and a length is never a bool") {
  const Kernel k = runtime.parse(
      "kernel k(x: out i64[], const flag: bool, length: i64 = 7) { x[] = select(flag, length, 0) "
      "}");
  const Tensor x = tensor(DType::i64, {});
  bool yes = true;
  const Tensor boxed(&yes, DType::boolean, {});
  for (const Value& flag : std::vector<Value>{true, boxed, 1}) {
    first_of<std::int64_t>(x) = -1;
    k({x, flag});
    CHECK(first_of<std::int64_t>(x) == 7);
  }
  CHECK(runtime.stats().compiles == 1);
  CHECK(refusal(k, {x, 2}) ==
        "k: argument 'flag' must be a bool, or the integer 0 or 1, but got the integer 2");
  CHECK(refusal(k, {x, true, true}) ==
        "k: argument 'length' must be an integer, but got the bool true");
  CHECK(refusal(k, {x, true, 4.0}) ==
        "k: argument 'length' must be an integer, but got the float 4.0");
}

TEST_CASE_METHOD(Host, "no value of an integer changes its type or its key") {
  const Kernel k = runtime.parse("kernel k(x: out i64[], n: i64) { x[] = n << 31 }");
  const Tensor x = tensor(DType::i64, {});
  for (std::int64_t n : {42L, 1L, 0L, 16L, 1L << 31}) {
    k({x, Tensor(&n, DType::i64, {})});
    CHECK(first_of<std::int64_t>(x) == n << 31);
  }
  CHECK(runtime.stats().compiles == 1);
}

TEST_CASE_METHOD(Host, "a value out of range is refused, never wrapped") {
  const Kernel k = runtime.parse("kernel k(n: i32 = 0, seed: u64 = 0, scale: f16 = 1) {}");
  CHECK(
      refusal(k, {1L << 31}) ==
      "k: argument 'n' is 2147483648, which is out of the range of i32: -2147483648 to 2147483647");
  CHECK(refusal(k, {0, -1}) ==
        "k: argument 'seed' is -1, which is out of the range of u64: 0 to 18446744073709551615");
  CHECK(refusal(k, {0, 0, 70000}) ==
        "k: argument 'scale' is 70000, which is out of the range of f16");
  CHECK_NOTHROW(k({INT32_MIN, UINT64_MAX, 65504}));
}

TEST_CASE_METHOD(Host, "a scalar on the GPU is refused where the host would have to see it") {
  const Kernel k = runtime.parse("kernel k(n: i32 = 0, const width: i64 = 1) {}");
  const Tensor on_gpu = tensor(DType::i64, {}, Device::cuda());
  CHECK(refusal(k, {on_gpu}) ==
        "k: argument 'n' is i32, but got a tensor i64[] on the GPU, where its range cannot be "
        "checked; make it i32");
  CHECK(refusal(k, {0, on_gpu}) ==
        "k: argument 'width' is compiled into the kernel, so the host must know it, but it is on "
        "the GPU; pass its value");
}

TEST_CASE_METHOD(MockGpu, "a 0-d tensor goes by value from the host, and with no wait from the GPU",
                 "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Kernel lion = runtime.kernel("lion");
  const auto step = [&](const Value& lr) {
    lion({tensor(DType::f32, {3}), tensor(DType::f32, {3}), tensor(DType::f32, {3}), lr});
  };
  float lr = 0.1F;
  step(lr);
  step(Tensor(&lr, DType::f32, {}));
  CHECK(runtime.stats().compiles == 1);
  CHECK(mock.record().launches.size() == 2);

  step(tensor(DType::f32, {}));
  const MockRecord record = mock.record();
  REQUIRE(record.launches.size() == 4);
  CHECK(record.launches[2].function == "lion_checks0");
  CHECK(record.launches[3].function == "lion_stage1");
  CHECK(record.synchronizations == 0);
}

}  // namespace
}  // namespace kiln::test::scalars_test
