#include <dlfcn.h>

#include "tests/runtime/normalize.hpp"
#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::gpu_test {
namespace {

using runtime::cuda::DeviceScope;
using runtime::cuda::Driver;

constexpr std::size_t size = 4096;

const Driver& driver() { return Driver::open(Options::from_environment().libcuda); }

void must(CUresult result) { driver().check(result, "setting up a test"); }

/// Not ordered with the default stream, so that work sent there by mistake shows.
class Stream {
 public:
  Stream() { must(driver().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING)); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() {
    if (graph_ != nullptr) driver().cuGraphExecDestroy(graph_);
    driver().cuStreamDestroy(stream_);
  }

  [[nodiscard]] CUstream get() const { return stream_; }
  void wait() const { must(driver().cuStreamSynchronize(stream_)); }

  /// In the strictest mode, where a stray allocation or wait spoils the capture.
  template <typename Action>
  void capture(const Action& action) {
    must(driver().cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK_NOTHROW(action());
    CUgraph graph = nullptr;
    must(driver().cuStreamEndCapture(stream_, &graph));
    must(driver().cuGraphInstantiateWithFlags(&graph_, graph, 0));
    must(driver().cuGraphDestroy(graph));
  }

  void replay() const {
    must(driver().cuGraphLaunch(graph_, stream_));
    wait();
  }

 private:
  DeviceScope scope_{driver(), 0};
  CUstream stream_ = nullptr;
  CUgraphExec graph_ = nullptr;
};

/// A context that the host made, current for this scope. Kiln itself never makes one.
class OwnContext {
 public:
  OwnContext() {
    must(function<CUresult(CUcontext*, unsigned, CUdevice)>("cuCtxCreate_v2")(
        &context_, 0, driver().device(0).handle));
  }
  OwnContext(const OwnContext&) = delete;
  OwnContext& operator=(const OwnContext&) = delete;
  ~OwnContext() { destroy_(context_); }

  [[nodiscard]] bool is_current() const {
    CUcontext current = nullptr;
    must(driver().cuCtxGetCurrent(&current));
    return current == context_;
  }

 private:
  template <typename Signature>
  static Signature* function(const char* name) {
    void* address = dlsym(dlopen(driver().path().c_str(), RTLD_NOW | RTLD_NOLOAD), name);
    REQUIRE(address != nullptr);
    return reinterpret_cast<Signature*>(address);
  }

  CUresult (*destroy_)(CUcontext) = function<CUresult(CUcontext)>("cuCtxDestroy_v2");
  CUcontext context_ = nullptr;
};

bool all_equal(const Memory& memory, float value) {
  return memory.download<float>() == std::vector<float>(memory.size() / sizeof value, value);
}

TEST_CASE("a call takes its place in the caller's stream", "[gpu]") {
  if (!Backend::has_gpu()) SKIP_TEST("there is no GPU");
  const Backend gpu(Backend::Kind::gpu);
  const Kernel normalize = gpu.runtime().parse(normalize_text);
  const Memory x = gpu.zeros<float>(size);
  const Memory ones = gpu.upload(std::vector<float>(size, 1));
  const Stream stream;
  normalize.prepare({x.tensor(DType::f32)});
  for (int round = 1; round <= 50; ++round) {
    must(driver().cuMemcpyDtoDAsync(reinterpret_cast<CUdeviceptr>(x.data()),
                                    reinterpret_cast<CUdeviceptr>(ones.data()), x.size(),
                                    stream.get()));
    normalize({x.tensor(DType::f32), round * size}, {.stream = stream.get()});
  }
  stream.wait();
  CHECK(all_equal(x, 50));
}

TEST_CASE("one binary serves the primary context and each that the caller makes", "[gpu]") {
  if (!Backend::has_gpu()) SKIP_TEST("there is no GPU");
  const Backend gpu(Backend::Kind::gpu);
  const Kernel normalize = gpu.runtime().parse(normalize_text);
  const auto check_a_call = [&] {
    const Memory x = gpu.upload(std::vector<float>(size, 1));
    const Stream stream;
    normalize({x.tensor(DType::f32), 3 * size}, {.stream = stream.get()});
    stream.wait();
    CHECK(all_equal(x, 3));
  };
  for (int round = 0; round < 2; ++round) {
    {
      const OwnContext context;
      check_a_call();
      CHECK(context.is_current());
    }
    check_a_call();
  }
  CHECK(gpu.runtime().stats().compiles == 1);
}

TEST_CASE("a graph captures the first call of a key, and reads a device rate at each replay",
          "[gpu]") {
  if (!Backend::has_gpu()) SKIP_TEST("there is no GPU");
  const Backend gpu(Backend::Kind::gpu);
  const Kernel lion = gpu.runtime().kernel("lion");
  const Memory p = gpu.zeros<float>(size);
  const Memory g = gpu.upload(std::vector<float>(size, 1));
  const Memory m = gpu.zeros<float>(size);
  const Memory lr = gpu.zeros<float>(1);
  const Memory workspace = gpu.zeros<char>(1024);
  const auto halves = [](const Memory& memory) {
    return std::vector{memory.tensor(DType::f32, {1001}),
                       memory.tensor(DType::f32, {size - 1001}, 1001)};
  };
  Stream stream;
  CallOptions options{.stream = stream.get()};
  if (GENERATE(true, false)) options = {stream.get(), workspace.data(), workspace.size()};

  stream.capture(
      [&] { lion({halves(p), halves(g), halves(m), lr.tensor(DType::f32, {})}, options); });
  CHECK(gpu.runtime().stats().compiles == 1);
  CHECK(all_equal(m, 0));
  float expected = 0;
  for (const float rate : {0.5F, 0.125F, 2.0F}) {
    lr.upload(std::vector{rate});
    stream.replay();
    CHECK(all_equal(p, expected -= rate));
  }
}

TEST_CASE("a graph replays a reduction with scratch", "[gpu]") {
  if (!Backend::has_gpu()) SKIP_TEST("there is no GPU");
  const Backend gpu(Backend::Kind::gpu);
  const Kernel normalize = gpu.runtime().parse(normalize_text);
  const Memory x = gpu.zeros<float>(size);
  Stream stream;
  stream.capture([&] { normalize({x.tensor(DType::f32), size}, {.stream = stream.get()}); });
  for (const float value : {2.0F, 8.0F}) {
    x.upload(std::vector<float>(size, value));
    stream.replay();
    CHECK(all_equal(x, 1));
  }
}

}  // namespace
}  // namespace kiln::test::gpu_test
