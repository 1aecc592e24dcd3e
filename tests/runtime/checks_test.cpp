#include "codegen/checks.hpp"
#include "src/runtime/cuda/driver.hpp"
#include "tests/runtime/gather.hpp"
#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/mock_gpu.hpp"

namespace kiln::test::checks_test {
namespace {

/// The CPU raises at once. A GPU's call returns, and the failure is raised once it has run.
std::string failure_of(const Backend& backend, const Memory& watched, const auto& call) {
  if (backend.kind() != Backend::Kind::gpu) return message_of<ArgumentError>(call);
  call();
  static_cast<void>(watched.download<std::byte>());
  return message_of<ArgumentError>([&] { backend.runtime().check(); });
}

TEST_CASE("a requirement on a tensor's elements stops the call before it stores") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel gather = backend.runtime().parse(gather_text);
    const Memory table = backend.upload(std::vector<float>{10, 20, 30, 40});
    std::vector<std::int32_t> good(100'000, 2);
    std::vector<std::int32_t> bad = good;
    bad[77'777] = -9;
    const Memory ids = backend.upload(bad);
    const Memory y = backend.zeros<float>(good.size());
    const auto call = [&] {
      gather({table.tensor(DType::f32), ids.tensor(DType::i32), y.tensor(DType::f32)});
    };
    CHECK_THAT(failure_of(backend, y, call),
               contains("gather: ids[77777] is -9, but 'table' has 4 elements"));
    CHECK(y.download<float>() == std::vector<float>(good.size(), 0));
    ids.upload(good);
    call();
    CHECK(y.download<float>() == std::vector<float>(good.size(), 30));
    backend.runtime().check();
  }
}

TEST_CASE("a requirement may follow a reduction, and stand in a branch or a loop") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel k = backend.runtime().parse(R"(
      kernel k(x: f16[n], y: out f32[2, 32], limit: f32, strict: bool) {
        if strict { require limit > 1, "the limit {} is too low", limit }
        for j in 0..n { require x[j] >= 0, "x[{}] = {} is negative: {}", j, x[j], true }
        each i in n { reduce total = sum(f32(x[i])) }
        require total <= limit, "the sum {} is over {}", total, f64(limit)
        y[1, 0] = total
        grid i in 1 { y[0, column_index(32)] = total }
      })");
    const Memory x = backend.upload(std::vector<std::uint16_t>{0x3c00, 0xc000});
    const Memory y = backend.zeros<float>(64);
    const auto call = [&](double limit, bool strict) {
      k({x.tensor(DType::f16), y.tensor(DType::f32, {2, 32}), limit, strict});
    };
    CHECK(message_of<ArgumentError>([&] { call(0.5, true); }) == "k: the limit 0.5 is too low");
    CHECK_THAT(failure_of(backend, y, [&] { call(9, true); }),
               contains("k: x[1] = -2.0 is negative: true"));
    x.upload(std::vector<std::uint16_t>{0x3c00, 0x4000});
    CHECK_THAT(failure_of(backend, y, [&] { call(0.5, false); }),
               contains("k: the sum 3.0 is over 0.5"));
    CHECK(y.download<float>() == std::vector<float>(64, 0));
    call(9, true);
    CHECK(y.download<float>()[31] == 3);
    CHECK(y.download<float>()[32] == 3);
  }
}

TEST_CASE("one member's failure keeps every member of a list from storing") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel k = backend.runtime().parse(R"(
      kernel k<T: float>(x: inout T[*n], count: each inout i32[]) {
        require T == f32 or count[] >= 0, "'count' is {}", count[]
        count[] += 1
        each i in n { x[i] = 1 }
      })");
    const Memory x = backend.zeros<double>(3);
    const Memory counts = backend.upload(std::vector<std::int32_t>{-1, 0, -5});
    const std::vector xs{x.tensor(DType::f32, {1}), x.tensor(DType::f64, {1}, 1),
                         x.tensor(DType::f64, {1}, 2)};
    const std::vector each{counts.tensor(DType::i32, {}), counts.tensor(DType::i32, {}, 1),
                           counts.tensor(DType::i32, {}, 2)};
    CHECK_THAT(failure_of(backend, x, [&] { k({xs, each}); }),
               contains("k: 'count' is -5 (member 2)"));
    CHECK(counts.download<std::int32_t>() == std::vector{-1, 0, -5});
    CHECK(x.download<double>() == std::vector<double>(3, 0));
    counts.upload(std::vector<std::int32_t>{-1, 0, 5});
    k({xs, each});
    CHECK(counts.download<std::int32_t>() == std::vector{0, 1, 6});
    CHECK(x.download<double>()[2] == 1);
  }
}

TEST_CASE("a scalar on the device is checked like one on the host") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Memory memory = backend.upload(std::vector<float>{1, 1, 1, -0.5});
    const auto part = [&](int i) { return memory.tensor(DType::f32, {1}, i); };
    const auto call = [&] {
      backend.runtime().kernel("lion")(
          {part(0), part(1), part(2), 0.1, {"beta1", memory.tensor(DType::f32, {}, 3)}});
    };
    CHECK_THAT(failure_of(backend, memory, call),
               contains("lion: argument 'beta1' must lie in [0, 1], but got -0.5"));
    CHECK(memory.download<float>() == std::vector<float>{1, 1, 1, -0.5});
  }
}

TEST_CASE_METHOD(MockGpu, "the next call raises what a GPU found, once, and nothing waits",
                 "[mock]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Kernel gather = runtime.parse(gather_text);
  const auto call = [&] {
    gather({tensor(DType::f32, {4}, 1), tensor(DType::i32, {8}, 1), tensor(DType::f32, {8}, 1)});
  };
  call();
  call();
  const MockRecord record = mock.record();
  REQUIRE(record.launches.size() == 4);
  const auto checking = std::bit_cast<codegen::Checking>(record.launches[0].checking);
  CHECK(checking.ticket != std::bit_cast<codegen::Checking>(record.launches[2].checking).ticket);
  *std::bit_cast<codegen::Failure*>(checking.failure) = {
      codegen::Failure::ready, checking.launch, 0, -1, {3, 9, 4}};

  CHECK(message_of<ArgumentError>(call) ==
        "gather: ids[3] is 9, but 'table' has 4 elements; cuda:1 found this in an earlier call, "
        "which stored nothing");
  CHECK(mock.record().launches.size() == 4);
  call();
  CHECK(mock.record().synchronizations == 0);
}

}  // namespace
}  // namespace kiln::test::checks_test
