#include <atomic>
#include <cstdlib>
#include <new>

#include "kiln/kiln.h"
#include "tests/runtime/normalize.hpp"
#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"

namespace {

std::atomic<int> allocations = 0;

}  // namespace

#ifndef __SANITIZE_ADDRESS__
void* operator new(std::size_t size) {
  ++allocations;
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }
#endif

namespace kiln::test::allocation_test {
namespace {

TEST_CASE("a warm call allocates nothing") {
  if (allocations == 0) SKIP_TEST("AddressSanitizer has its own operator new");
  constexpr std::int64_t size = 1 << 18;
  for (const Backend& backend : Backend::compiled()) {
    INFO(backend.name());
    const Kernel sgd = backend.runtime().kernel("sgd");
    const Kernel normalize = backend.runtime().parse(normalize_text);
    const Memory weights = backend.zeros<float>(size);
    const Memory gradients = backend.zeros<float>(size);
    const Tensor p = weights.tensor(DType::f32);
    const Tensor g = gradients.tensor(DType::f32);
    const std::vector ps{weights.tensor(DType::f32, {9}), weights.tensor(DType::bf16, {9}, 32)};
    const std::vector gs(2, gradients.tensor(DType::f32, {9}).with_strides({2}));
    const auto calls = [&](double lr) {
      const int before = allocations;
      sgd({p, g, {"weight_decay", lr}, {"lr", lr}});
      sgd({ps, gs, lr});
      normalize({p});
      return allocations - before;
    };
    CHECK(calls(0.1) > 0);
    calls(0.2);
    CHECK(calls(0.3) == 0);
  }
}

TEST_CASE("a warm call from C allocates nothing, though it is recorded and logged") {
  if (allocations == 0) SKIP_TEST("AddressSanitizer has its own operator new");
  const TemporaryFolder folder;
  kiln_options* options = nullptr;
  kiln_runtime* runtime = nullptr;
  kiln_kernel* sgd = nullptr;
  kiln_call* call = nullptr;
  kiln_options_create(0, &options);
  kiln_options_set(options, "record", (folder.path() / "manifest").c_str());
  kiln_options_set(options, "log", "1");
  kiln_options_set_message_handler(options, [](const char*, void*) {}, nullptr);
  kiln_runtime_create(options, &runtime);
  kiln_kernel_get(runtime, "sgd", &sgd);
  REQUIRE(kiln_call_create(sgd, &call) == KILN_OK);
  float weight = 0, gradient = 1;
  const kiln_tensor p{.data = &weight, .dtype = KILN_F32}, g{.data = &gradient, .dtype = KILN_F32};
  int before = 0;
  for (const double lr : {1, 2, 4}) {
    before = allocations;
    kiln_call_set_tensor(call, "p", &p);
    kiln_call_set_tensor(call, "g", &g);
    kiln_call_set_float(call, "lr", lr);
    kiln_call_run(call, nullptr);
  }
  const int made = allocations - before;
  CHECK(made == 0);
  CHECK(weight == -7);
  kiln_call_destroy(call);
  kiln_kernel_destroy(sgd);
  kiln_runtime_destroy(runtime);
  kiln_options_destroy(options);
}

}  // namespace
}  // namespace kiln::test::allocation_test
