#include "src/runtime/cuda/driver.hpp"

#include <thread>
#include <vector>

#include "codegen/cuda/nvrtc.hpp"
#include "kiln/error.hpp"
#include "src/runtime/buffer.hpp"
#include "src/runtime/cuda/module.hpp"
#include "src/runtime/devices.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/mock_cuda/mock_cuda.hpp"

namespace kiln::test::driver_test {
namespace {

using namespace runtime::cuda;

std::string failure_of(const MockCuda& mock) {
  return message_of<DeviceError>([&] { Driver::open(mock.path()); });
}

const std::string& cubin() {
  static const std::string bytes =
      codegen::Nvrtc::open({}, 0)
          .compile(R"(extern "C" __global__ void empty() {})", codegen::Target::for_gpu(9, 0))
          .cubin;
  return bytes;
}

}  // namespace

TEST_CASE("the driver describes its devices, and threads share one copy of it", "[mock]") {
  const MockCuda mock({{"MOCK_CUDA_VERSION", 12040}, {"MOCK_CUDA_SM", 86}});
  const Driver* other = nullptr;
  std::thread thread([&] { other = &Driver::open(mock.path()); });
  const Driver& driver = Driver::open(mock.path());
  thread.join();
  CHECK(other == &driver);
  CHECK(driver.version() == 12040);
  CHECK(driver.device_count() == 2);
  CHECK(driver.device(1).name == "Mock GPU 1");
  CHECK(driver.device(1).target.name() == "sm_86");
  CHECK_THAT(message_of<DeviceError>([&] { (void)driver.device(2); }),
             contains("no cuda:2; this process sees 2 GPUs"));
}

TEST_CASE("a driver that cannot start says why, and what to do", "[mock]") {
  CHECK_THAT(failure_of(MockCuda({{"MOCK_CUDA_INIT", 100}})), contains("reports no device"));
  CHECK_THAT(failure_of(MockCuda({{"MOCK_CUDA_DEVICES", 0}})), contains("nvidia-smi"));
  CHECK_THAT(failure_of(MockCuda({{"MOCK_CUDA_INIT", 803}})),
             contains("kernel module") && contains("reboot"));
  CHECK_THAT(failure_of(MockCuda({{"MOCK_CUDA_INIT", 999}})), contains("error 999"));
  CHECK_THAT(failure_of(MockCuda({{"MOCK_CUDA_VERSION", 12000}})),
             contains("supports CUDA 12.0, and Kiln needs 12.1") && contains("530"));
}

TEST_CASE("a wrong override is an error, not a reason to search") {
  const TemporaryFolder folder;
  const auto failure = [](const std::filesystem::path& path) {
    return message_of<DeviceError>([&] { Driver::open(path); });
  };
  CHECK_THAT(failure(folder.path() / "absent\n"),
             contains("absent\\x0a") && contains("KILN_LIBCUDA chose this file"));
  CHECK_THAT(failure(folder.write("text", "not a library")), contains("does not load"));
  CHECK_THAT(failure("libm.so.6"), contains("has no function cuDriverGetVersion"));
}

TEST_CASE("a device scope switches only when it must, and restores the caller's context",
          "[mock]") {
  const MockCuda mock;
  const Driver& driver = Driver::open(mock.path());
  CUcontext hosts = nullptr;
  REQUIRE(driver.cuDevicePrimaryCtxRetain(&hosts, 0) == CUDA_SUCCESS);
  REQUIRE(driver.cuCtxPushCurrent(hosts) == CUDA_SUCCESS);
  {
    const DeviceScope same(driver, 0);
    CHECK(mock.record().pushes == 1);
    const DeviceScope other(driver, 1);
    const DeviceScope again(driver, 1);
    CHECK(mock.record().context_stack == std::vector{0, 1});
  }
  CHECK(mock.record().context_stack == std::vector{0});
}

TEST_CASE("a module loads while a stream captures, and launches on the scope's device", "[mock]") {
  const MockCuda mock;
  const Driver& driver = Driver::open(mock.path());
  const DeviceScope scope(driver, 1);
  CUstream stream = nullptr;
  REQUIRE(driver.cuStreamCreate(&stream, 0) == CUDA_SUCCESS);
  REQUIRE(driver.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL) == CUDA_SUCCESS);

  CUfunction function = Module(driver, cubin()).function("empty", 1, 100'000);
  driver.check(
      driver.cuLaunchKernel(function, 7, 1, 1, 32, 1, 1, 100'000, stream, nullptr, nullptr),
      "launching");
  const MockLaunch launch = mock.record().launches.at(0);
  CHECK(launch.function == "empty");
  CHECK(launch.grid[0] == 7);
  CHECK(launch.device == 1);
  CHECK(launch.stream == stream);

  CUdeviceptr address = 0;
  CHECK(driver.cuMemAlloc(&address, 1) == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

TEST_CASE("what the driver refuses to load is named", "[mock]") {
  const MockCuda mock;
  const Driver& driver = Driver::open(mock.path());
  const Module module(driver, cubin());
  CHECK_THAT(message_of<DeviceError>([&] { Module(driver, "junk"); }),
             contains("loading a cubin: CUDA_ERROR_INVALID_IMAGE"));
  CHECK_THAT(message_of<DeviceError>([&] { (void)module.function("other", 0, 0); }),
             contains("loading other on cuda:0: CUDA_ERROR_NOT_FOUND"));
  CHECK_THAT(message_of<DeviceError>([&] { (void)module.function("empty", 0, 300'000); }),
             contains("300000 bytes of shared memory"));
  CHECK(mock.record().context_stack.empty());
}

TEST_CASE("a buffer holds what was uploaded, and is freed once", "[mock]") {
  const MockCuda mock;
  using runtime::Buffer;
  const auto first_gpu = runtime::open_device({.libcuda = mock.path()}, Device::cuda(0));
  const auto second_gpu = runtime::open_device({.libcuda = mock.path()}, Device::cuda(1));
  {
    const std::vector sent{1, 2, 3};
    std::vector received{0, 0, 0};
    Buffer first(*second_gpu, sizeof(int) * 3);
    first.upload(std::as_bytes(std::span(sent)));
    const Buffer second = std::move(first);
    second.download(std::as_writable_bytes(std::span(received)));
    CHECK(received == sent);
    CHECK(Buffer(*first_gpu, 0).data() == nullptr);
    CHECK(mock.record().live_allocations == 1);
  }
  CHECK(mock.record().live_allocations == 0);
  CHECK_THAT(message_of<DeviceError>([&] { Buffer(*first_gpu, std::size_t{1} << 40); }),
             contains("allocating 1099511627776 bytes on cuda:0: CUDA_ERROR_OUT_OF_MEMORY"));
}

}  // namespace kiln::test::driver_test
