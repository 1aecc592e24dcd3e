#include <xmmintrin.h>

#include <bit>

#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/fork.hpp"
#include "tests/support/mock_gpu.hpp"

namespace kiln::test::host_test {
namespace {

constexpr std::string_view scale_text =
    "kernel scale(x: inout f32[*n], by: f32) { each i in n { x[i] = x[i] * by + 0x1p-149 * 2 } }";

/// Enough for the work to be shared between threads.
constexpr std::size_t size = 1 << 17;

TEST_CASE("a forked child runs old binaries on the CPU, and compiles new ones") {
  const Backend cpu(Backend::Kind::cpu);
  const Kernel scale = cpu.runtime().parse(scale_text);
  const Memory x = cpu.upload(std::vector<float>(size, 1));
  scale({x.tensor(DType::f32), 2});
  CHECK(holds_in_a_child([&] {
    scale({x.tensor(DType::f32), 3});
    scale({std::vector{x.tensor(DType::f32)}, 5});
    return x.download<float>() == std::vector<float>(size, 30);
  }));
}

TEST_CASE_METHOD(MockGpu, "a child forked after a GPU launch is told to spawn instead", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Kernel scale = runtime.parse(scale_text);
  scale({tensor(DType::f32, {4}), 2});
  CHECK(holds_in_a_child([&] {
    return message_of<DeviceError>([&] { scale({tensor(DType::f32, {4}), 2}); }).find("spawn") !=
           std::string::npos;
  }));
}

TEST_CASE("a host that flushes subnormals and rounds toward zero changes no result") {
  constexpr unsigned careless = 0xffc0;
  constexpr unsigned status_flags = 0x3f;
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    // In units of the least subnormal, 5 * 0.75 rounds to 4, and the kernel adds 2.
    const Memory x = backend.upload(std::vector<std::uint32_t>(size, 5));
    const unsigned usual = _mm_getcsr();
    _mm_setcsr(careless);
    backend.runtime().parse(scale_text)({x.tensor(DType::f32), 0.75});
    const unsigned after = _mm_getcsr();
    _mm_setcsr(usual);
    CHECK((after & ~status_flags) == careless);
    CHECK((x.download<std::uint32_t>() == std::vector<std::uint32_t>(size, 6)));
  }
}

TEST_CASE("the number of threads changes no bit of a sum") {
  std::vector<float> x(size + 77);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = 1.0F / static_cast<float>(i % 1000 + 1);
  const TemporaryFolder folder;
  const auto sum = [&](Options options) {
    options.cache_dir = folder.path();
    float total = 0;
    Runtime(options).parse(
        "kernel k(x: f32[*n], y: out f32[]) { each i in n { reduce t = sum(x[i]) } y[] = t }")(
        {Tensor(x.data(), DType::f32, {std::ssize(x)}), Tensor(&total, DType::f32, {})});
    return std::bit_cast<std::uint32_t>(total);
  };
  const std::uint32_t expected = sum({.interpret = true});
  for (const int threads : {1, 2, 3}) CHECK(sum({.threads = threads}) == expected);
}

}  // namespace
}  // namespace kiln::test::host_test
