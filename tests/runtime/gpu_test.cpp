#include <dlfcn.h>

#include <future>

#include "src/runtime/cuda/workspace.hpp"
#include "tests/runtime/empty_scratch.hpp"
#include "tests/runtime/gather.hpp"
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

TEST_CASE("each replay of a graph checks afresh", "[gpu]") {
  if (!Backend::has_gpu()) SKIP_TEST("there is no GPU");
  const Backend gpu(Backend::Kind::gpu);
  const Kernel gather = gpu.runtime().parse(gather_text);
  const Memory table = gpu.upload(std::vector<float>{10, 20});
  const Memory ids = gpu.zeros<int>(size);
  const Memory y = gpu.zeros<float>(size);
  Stream stream;
  stream.capture([&] {
    gather({table.tensor(DType::f32), ids.tensor(DType::i32), y.tensor(DType::f32)},
           {.stream = stream.get()});
  });
  float expected = 0;
  for (const int id : {5, 1, 7, 8, 0}) {
    ids.upload(std::vector<int>(size, id));
    stream.replay();
    if (id < 2) {
      expected = id == 0 ? 10 : 20;
      gpu.runtime().check();
    } else {
      CHECK_THAT(message_of<ArgumentError>([&] { gpu.runtime().check(); }),
                 contains("] is " + std::to_string(id)));
    }
    CHECK(all_equal(y, expected));
  }
}

TEST_CASE("checks outlast the context that made the first", "[gpu]") {
  if (!Backend::has_gpu()) SKIP_TEST("there is no GPU");
  const Backend gpu(Backend::Kind::gpu);
  const Kernel gather = gpu.runtime().parse(gather_text);
  for (int round = 0; round < 2; ++round) {
    const OwnContext context;
    const Memory memory = gpu.upload(std::vector<int>{0, 9, 0});
    gather({memory.tensor(DType::f32, {1}), memory.tensor(DType::i32, {1}, 1),
            memory.tensor(DType::f32, {1}, 2)});
    must(driver().cuCtxSynchronize());
    CHECK_THAT(message_of<ArgumentError>([&] { gpu.runtime().check(); }), contains("is 9"));
  }
}

TEST_CASE("a call takes workspace while another thread captures", "[gpu]") {
  if (!Backend::has_gpu()) SKIP_TEST("there is no GPU");
  const Backend gpu(Backend::Kind::gpu);
  const Kernel normalize = gpu.runtime().parse(normalize_text);
  const Kernel gather = gpu.runtime().parse(gather_text);
  const Memory captured = gpu.upload(std::vector<float>(size, 2));
  const Memory eager = gpu.upload(std::vector<float>(size, 2));
  const Memory ids = gpu.zeros<int>(size);
  const Memory y = gpu.zeros<float>(size);
  Stream stream;
  const Stream other;
  stream.capture([&] {
    normalize({captured.tensor(DType::f32), size}, {.stream = stream.get()});
    std::async(std::launch::async, [&] {
      normalize({eager.tensor(DType::f32), 3 * size}, {.stream = other.get()});
      gather({eager.tensor(DType::f32), ids.tensor(DType::i32), y.tensor(DType::f32)},
             {.stream = other.get()});
    }).get();
  });
  other.wait();
  stream.replay();
  CHECK(all_equal(captured, 1));
  CHECK(all_equal(y, 3));
}

TEST_CASE("workspace without a memory pool serves streams and graphs", "[gpu]") {
  if (!Backend::has_gpu()) SKIP_TEST("there is no GPU");
  using runtime::cuda::Workspace;
  const Backend gpu(Backend::Kind::gpu);
  const Kernel normalize = gpu.runtime().parse(normalize_text);
  const auto call = [&](const Memory& x, const Stream& stream) {
    const std::size_t bytes = normalize.workspace_size({x.tensor(DType::f32)});
    Workspace workspace(driver(), stream.get());
    void* address = workspace.allocate(bytes, 0, Workspace::Source::kept_blocks);
    normalize({x.tensor(DType::f32), size}, {stream.get(), address, bytes});
    return address;
  };
  const Memory x = gpu.upload(std::vector<float>(size, 2));
  const Memory y = gpu.upload(std::vector<float>(size, 4));
  Stream first;
  const Stream second;
  CHECK(call(x, first) == call(y, second));
  void* in_graph = nullptr;
  first.capture([&] { in_graph = call(x, first); });
  CHECK(call(y, second) != in_graph);
  first.wait();
  x.upload(std::vector<float>(size, 8));
  first.replay();
  second.wait();
  CHECK(all_equal(x, 1));
  CHECK(all_equal(y, 1));
}

TEST_CASE("a dot reads zeros from empty scratch, whatever ran before", "[gpu]") {
  if (!Backend::has_gpu()) SKIP_TEST("there is no GPU");
  const Backend gpu(Backend::Kind::gpu);
  const Kernel k = gpu.runtime().parse(empty_scratch_text);
  const Memory a = gpu.upload(std::vector<std::uint16_t>(size, 0x3c00));
  const Memory y = gpu.zeros<float>(size);
  for (const int rows : {0, 3, 0}) {
    k({a.tensor(DType::f16, {64, 64}), y.tensor(DType::f32, {64, 64}), rows});
    CHECK(all_equal(y, static_cast<float>(rows)));
  }
}

}  // namespace
}  // namespace kiln::test::gpu_test
