#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>

#include "src/runtime/cuda/driver.hpp"
#include "src/runtime/devices.hpp"
#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::large_test {
namespace {

constexpr std::int64_t count = (std::int64_t{1} << 31) + 1;
constexpr std::uint16_t one = 0x3f80;
constexpr std::uint16_t minus_half = 0xbf00;

/// Where an index or a byte offset outgrows 31 or 32 bits, and both ends.
constexpr std::array<std::int64_t, 5> watched{0, (1 << 30) - 1, 1 << 30, count - 2, count - 1};

/// Over 4 GiB of addresses, nearly all of which map one small window again and again.
class FoldedArray {
 public:
  explicit FoldedArray(std::uint16_t value) {
    void* base =
        mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(base != MAP_FAILED);
    data_ = static_cast<std::uint16_t*>(base);
    const int file = memfd_create("window", MFD_CLOEXEC);
    REQUIRE(ftruncate(file, window * 2) == 0);
    for (std::int64_t first = 0; first < count; first += window) {
      const bool is_own =
          std::ranges::any_of(watched, [&](auto i) { return i / window == first / window; });
      const int flags = MAP_FIXED | MAP_POPULATE | MAP_SHARED | (is_own ? MAP_ANONYMOUS : 0);
      REQUIRE(mmap(data_ + first, window * 2, PROT_READ | PROT_WRITE, flags, is_own ? -1 : file,
                   0) != MAP_FAILED);
      if (is_own || first == window) std::fill_n(data_ + first, window, value);
    }
    close(file);
  }
  FoldedArray(const FoldedArray&) = delete;
  FoldedArray& operator=(const FoldedArray&) = delete;
  ~FoldedArray() { munmap(data_, bytes); }

  [[nodiscard]] Tensor tensor() const { return {data_, DType::bf16, {count}}; }
  std::uint16_t operator[](std::int64_t i) const { return data_[i]; }

 private:
  static constexpr std::int64_t window = 1 << 21;
  static constexpr std::size_t bytes = (count - 1 + window) * 2;

  std::uint16_t* data_;
};

TEST_CASE("lion reaches past 2^31 elements on the CPU", "[no-device][slow]") {
  const FoldedArray p(0);
  const FoldedArray g(one);
  const FoldedArray m(0);
  Backend(Backend::Kind::cpu).runtime().kernel("lion")({p.tensor(), g.tensor(), m.tensor(), 0.5});
  for (const std::int64_t i : watched) CHECK(p[i] == minus_half);
  CHECK(p[count] == 0);
}

TEST_CASE("lion reaches past 2^31 elements on the GPU", "[gpu]") {
  if (!Backend::has_gpu()) SKIP_TEST("there is no GPU");
  using namespace runtime::cuda;
  const Driver& driver = Driver::open(Options::from_environment().libcuda);
  const DeviceScope scope(driver, 0);
  const auto must = [&](CUresult result) { driver.check(result, "setting up a test"); };
  constexpr std::size_t bytes = (count + 1) * 2;
  std::size_t free = 0;
  std::size_t total = 0;
  must(driver.cuMemGetInfo(&free, &total));
  if (free < 3 * bytes + (1 << 30)) SKIP_TEST("the GPU has under 13 GiB free");

  const auto device = runtime::open_device(Options::from_environment(), Device::cuda());
  const runtime::Buffer memory(*device, 3 * bytes + 1024);
  const auto address = [&](int tensor) {
    return reinterpret_cast<CUdeviceptr>(memory.data()) + tensor * (bytes + 252);
  };
  const auto view = [&](int tensor) {
    return Tensor(std::bit_cast<void*>(address(tensor)), DType::bf16, {count}, Device::cuda());
  };
  const Backend gpu(Backend::Kind::gpu);
  const Kernel lion = gpu.runtime().kernel("lion");
  for (const bool as_list : {false, true}) {
    must(driver.cuMemsetD8Async(address(0), 0, memory.size(), nullptr));
    must(driver.cuMemsetD32Async(address(1), one * 0x10001U, bytes / 4, nullptr));
    if (as_list) {
      lion({std::vector{view(0)}, std::vector{view(1)}, std::vector{view(2)}, 0.5});
    } else {
      lion({view(0), view(1), view(2), 0.5});
    }
    const auto p = [&](std::int64_t i) {
      std::uint16_t bits = 1;
      must(driver.cuMemcpyDtoHAsync(&bits, address(0) + 2 * i, 2, nullptr));
      must(driver.cuStreamSynchronize(nullptr));
      return bits;
    };
    for (const std::int64_t i : watched) CHECK(p(i) == minus_half);
    CHECK(p(count) == 0);
  }
}

}  // namespace
}  // namespace kiln::test::large_test
