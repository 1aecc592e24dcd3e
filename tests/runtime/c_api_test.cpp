// docs/examples/embedded.c shows that the header is C.
#include <thread>

#include "kiln/kiln.h"
#include "tests/support/catch.hpp"
#include "tests/support/mock_gpu.hpp"

namespace kiln::test::c_api_test {
namespace {

constexpr const char* text = R"(
  kernel add(x: inout i32[*n], by: each i32, times: f32 = 1, big: u64?) {
    each i in n { x[i] += i32(f32(by) * times) + i32(big >> 63) } }
  kernel total(x: f32[*n], y: out f32[]) { each i in n { reduce all = sum(x[i]) } y[] = all })";

kiln_tensor view(void* data, const std::vector<std::int64_t>& shape, int dtype = KILN_I32) {
  return {
      .data = data, .shape = shape.data(), .rank = static_cast<int>(shape.size()), .dtype = dtype};
}

void ok(kiln_status status) {
  INFO(kiln_error_message());
  REQUIRE(status == KILN_OK);
}

void fails(kiln_status status, kiln_status expected, const std::string& cause) {
  CHECK(status == expected);
  CHECK_THAT(kiln_error_message(), contains(cause));
}

struct Handles {
  Handles() {
    ok(kiln_options_create(0, &options));
    ok(kiln_options_set(options, "cache_dir", folder.path().c_str()));
  }
  Handles(const Handles&) = delete;
  Handles& operator=(const Handles&) = delete;
  ~Handles() {
    kiln_options_destroy(options);
    kiln_runtime_destroy(runtime);
    kiln_kernel_destroy(kernel);
    kiln_call_destroy(call);
  }

  void open(const char* name) {
    ok(kiln_runtime_create(options, &runtime));
    ok(kiln_kernel_parse(runtime, text, name, &kernel));
    ok(kiln_call_create(kernel, &call));
  }

  void set(const char* name, const kiln_tensor& tensor) {
    ok(kiln_call_set_tensor(call, name, &tensor));
  }

  TemporaryFolder folder;
  kiln_options* options = nullptr;
  kiln_runtime* runtime = nullptr;
  kiln_kernel* kernel = nullptr;
  kiln_call* call = nullptr;
  std::vector<int> x{0, 0, 0, 0};
  const std::vector<std::int64_t> two{2}, none;
};

TEST_CASE_METHOD(Handles, "a C call keeps its arguments, and outlives its kernel and runtime") {
  open("add");
  const char* signature = nullptr;
  ok(kiln_kernel_signature(kernel, &signature));
  CHECK_THAT(signature, contains("add(x: inout i32[*n], by: each i32"));
  kiln_tensor even = view(x.data(), two);
  even.strides = two.data();
  set("x", even);
  ok(kiln_call_set_int(call, "by", 2));
  ok(kiln_call_set_float(call, "times", 2.5));
  ok(kiln_call_run(call, nullptr));
  std::uint64_t compiles = 0;
  ok(kiln_runtime_stat(runtime, "compiles", &compiles));
  CHECK(compiles == 1);

  kiln_kernel_destroy(std::exchange(kernel, nullptr));
  kiln_runtime_destroy(std::exchange(runtime, nullptr));
  ok(kiln_call_unset(call, "times"));
  ok(kiln_call_set_uint(call, "big", UINT64_MAX));
  ok(kiln_call_run(call, nullptr));
  CHECK(x == std::vector{8, 0, 8, 0});
}

TEST_CASE_METHOD(Handles, "a C call takes lists, and a bad member changes nothing") {
  open("add");
  std::vector by{1, 2};
  std::vector xs{view(x.data(), two), view(&x[2], two)};
  const std::vector bys{view(by.data(), none), view(&by[1], none)};
  ok(kiln_call_set_list(call, "x", xs.data(), 2));
  ok(kiln_call_set_list(call, "by", bys.data(), 2));
  xs[1].dtype = 0;
  fails(kiln_call_set_list(call, "x", xs.data(), 2), KILN_ARGUMENT_ERROR,
        "add: argument 'x[1]': 0 is no dtype");
  ok(kiln_call_run(call, nullptr));
  CHECK(x == std::vector{1, 1, 2, 2});
}

TEST_CASE_METHOD(Handles, "a C call takes 8-bit floats") {
  ok(kiln_runtime_create(options, &runtime));
  ok(kiln_kernel_parse(
      runtime, "kernel k(x: f8e4m3[n], y: out f8e5m2[n]) { each i in n { y[i] = f8e5m2(x[i]) } }",
      nullptr, &kernel));
  ok(kiln_call_create(kernel, &call));
  std::vector<std::uint8_t> bytes{0x38, 0xc4, 0, 0};
  set("x", view(bytes.data(), two, KILN_F8E4M3));
  set("y", view(&bytes[2], two, KILN_F8E5M2));
  ok(kiln_call_run(call, nullptr));
  CHECK(bytes == std::vector<std::uint8_t>{0x38, 0xc4, 0x3c, 0xc2});
}

TEST_CASE_METHOD(Handles, "a C call takes the host's workspace") {
  open("total");
  std::vector values{1.0F, 2.0F, 0.0F};
  set("x", view(values.data(), two, KILN_F32));
  set("y", view(&values[2], none, KILN_F32));
  std::size_t size = 0;
  ok(kiln_call_prepare(call, &size));
  std::vector<char> workspace(size);
  ok(kiln_call_set_workspace(call, workspace.data(), size - 1));
  fails(kiln_call_run(call, nullptr), KILN_ARGUMENT_ERROR, "bytes of workspace");
  ok(kiln_call_set_workspace(call, workspace.data(), size));
  ok(kiln_call_run(call, nullptr));
  CHECK(values[2] == 3);
}

TEST_CASE_METHOD(Handles,
                 "each kind of failure has its status in C, and its message on its thread") {
  ok(kiln_options_set(options, "libcuda", "/nowhere/libcuda.so.1"));
  fails(kiln_options_set(options, "compil", "never"), KILN_ARGUMENT_ERROR,
        "did you mean 'compile'?");
  fails(kiln_options_set(options, "threads", "0"), KILN_ARGUMENT_ERROR, "option 'threads' must be");
  open("add");
  kiln_kernel* other = kernel;
  fails(kiln_kernel_parse(runtime, "kernel {", nullptr, &other), KILN_COMPILE_ERROR, "<text>:1:8");
  CHECK(other == nullptr);
  fails(kiln_kernel_load(runtime, "/nowhere/a.kiln", nullptr, &other), KILN_ERROR, "cannot read");
  fails(kiln_kernel_get(nullptr, "lion", &other), KILN_ARGUMENT_ERROR,
        "'runtime' must not be NULL");
  fails(kiln_kernel_get(runtime, "lion", nullptr), KILN_ARGUMENT_ERROR, "must not be NULL");
  fails(kiln_call_run(nullptr, nullptr), KILN_ARGUMENT_ERROR, "'call' must not be NULL");
  fails(kiln_call_set_int(call, "time", 1), KILN_ARGUMENT_ERROR, "did you mean 'times'?");
  fails(kiln_call_run(call, nullptr), KILN_ARGUMENT_ERROR, "'x'");

  ok(kiln_call_set_int(call, "by", 1));
  kiln_tensor tensor = view(x.data(), two);
  tensor.flags = KILN_READ_ONLY;
  set("x", tensor);
  fails(kiln_call_run(call, nullptr), KILN_ARGUMENT_ERROR, "is read-only");
  tensor = view(x.data(), two);
  tensor.device = KILN_CUDA;
  set("x", tensor);
  fails(kiln_call_run(call, nullptr), KILN_DEVICE_ERROR, "/nowhere/libcuda.so.1");
  tensor.rank = -1;
  fails(kiln_call_set_tensor(call, "x", &tensor), KILN_ARGUMENT_ERROR, "the rank -1");
  std::thread([] { kiln_call_run(nullptr, nullptr); }).join();
  CHECK_THAT(kiln_error_message(), contains("the rank -1"));
}

TEST_CASE_METHOD(Handles, "an exception of a message handler stops at the C API") {
  std::string heard;
  const auto handler = [](const char* line, void* context) {
    *static_cast<std::string*>(context) = line;
    throw 1;
  };
  ok(kiln_options_set_message_handler(options, handler, &heard));
  ok(kiln_options_add_bundle(options, "kiln-", 5));
  fails(kiln_runtime_create(options, &runtime), KILN_ERROR, "the message handler threw");
  CHECK(heard == "kiln: warning: the bundle in memory is unusable: it is cut short at 5 bytes");
}

TEST_CASE_METHOD(Handles, "a C call reaches the GPU and the stream that it names", "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const MockCuda mock;
  ok(kiln_options_set(options, "libcuda", mock.path().c_str()));
  open("add");
  kiln_tensor tensor = view(x.data(), two);
  tensor.device = KILN_CUDA;
  tensor.device_index = 1;
  set("x", tensor);
  ok(kiln_call_set_int(call, "by", 1));
  ok(kiln_call_run(call, &x));
  CHECK(mock.record().launches.at(0).device == 1);
  CHECK(mock.record().launches.at(0).stream == &x);
}

}  // namespace
}  // namespace kiln::test::c_api_test
