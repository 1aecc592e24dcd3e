#include <fmt/format.h>

#include <algorithm>

#include "tests/runtime/normalize.hpp"
#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::stages_test {
namespace {

std::vector<Tensor> pieces_of(const Memory& memory, DType dtype,
                              const std::vector<std::int64_t>& sizes) {
  std::vector<Tensor> pieces;
  std::int64_t offset = 0;
  for (const std::int64_t size : sizes) {
    pieces.push_back(memory.tensor(dtype, {size}, offset));
    offset += size;
  }
  return pieces;
}

TEST_CASE("a reduction spans all the members of a list, and scratch outlives its stage") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Memory x = backend.upload(std::vector<float>(8192, 3));
    backend.runtime().parse(normalize_text)(
        {pieces_of(x, DType::f32, {5000, 0, 1, 3191}), 3 * 2048});
    CHECK((x.download<float>() == std::vector<float>(8192, 0.75)));
  }
}

TEST_CASE("a reduction over nothing gives its identity") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Memory results = backend.upload(std::vector{7, 7, 7});
    backend.runtime().parse(R"(kernel k(x: i32[*n], results: out i32[3]) {
      each i in n { reduce a = sum(x[i]) reduce b = min(x[i]) reduce c = all(x[i] > 0) }
      results[0], results[1], results[2] = a, b, i32(c) })")(
        {Tensor(nullptr, DType::i32, {0}, backend.device()), results.tensor(DType::i32)});
    CHECK(results.download<int>() == std::vector{0, INT32_MAX, 1});
  }
}

TEST_CASE("a shared counter advances once a call, and every member sees its old value") {
  constexpr std::int64_t members = 3000;
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel count = backend.runtime().parse(R"(
      kernel count<T: i32 | u32>(x: inout T[*n], calls: inout i32[], own: each inout i32[]) {
        let call = calls[] + 1
        calls[] = call
        own[] += call
        each i in n { x[i] = x[i] * 10 + T(call) }
      })");
    const Memory x = backend.zeros<int>(members);
    const Memory own = backend.zeros<int>(members);
    const Memory calls = backend.zeros<int>(1);
    std::vector<Tensor> xs;
    std::vector<Tensor> owns;
    for (std::int64_t i = 0; i < members; ++i) {
      xs.push_back(x.tensor(i % 10 == 1 ? DType::u32 : DType::i32, {1}, i));
      owns.push_back(own.tensor(DType::i32, {}, i));
    }
    for (int call = 0; call < 3; ++call) count({xs, calls.tensor(DType::i32, {}), owns});
    CHECK(calls.download<int>() == std::vector{3});
    CHECK((own.download<int>() == std::vector<int>(members, 6)));
    CHECK((x.download<int>() == std::vector<int>(members, 123)));
  }
}

TEST_CASE("a constant chooses which stages run") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel k = backend.runtime().parse(R"(kernel k(x: inout i32[n], const reverse: bool) {
      scratch copy: i32[n]
      each i in n { copy[i], x[i] = x[i], x[i] + 10 }
      if reverse { each i in n { x[i] = copy[n - 1 - i] } } })");
    const Memory x = backend.upload(std::vector{1, 2, 3});
    k({x.tensor(DType::i32), true});
    k({x.tensor(DType::i32), false});
    CHECK(x.download<int>() == std::vector{13, 12, 11});
  }
}

TEST_CASE("a call that is left with no stage checks its requirements and launches nothing") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel k = backend.runtime().parse(R"(kernel k(x: i32[n], y: out i32[n]?) {
      require n > 1, "too short"
      if present(y) { each i in n { y[i] = x[i] } } })");
    const Memory x = backend.zeros<int>(2);
    k({x.tensor(DType::i32)});
    CHECK(message_of<ArgumentError>([&] { k({x.tensor(DType::i32, {1})}); }) == "k: too short");
    CHECK(backend.runtime().stats().launches == 0);
  }
}

TEST_CASE("a call stays inside the workspace that it asked for, whatever that holds") {
  for (const Backend& backend : Backend::compiled()) {
    INFO(backend.name());
    const Kernel normalize = backend.runtime().parse(normalize_text);
    const Memory x = backend.upload(std::vector<float>(4096, 1));
    const std::vector<Tensor> list = pieces_of(x, DType::f32, {4093, 3});
    const std::size_t size = normalize.workspace_size({list});
    REQUIRE(size >= 4096 * sizeof(float));
    const Memory workspace = backend.upload(std::vector<std::uint8_t>(size + 64, 0xff));
    normalize({list, 1024}, {.workspace = workspace.data(), .workspace_size = size});

    CHECK((x.download<float>() == std::vector<float>(4096, 0.25)));
    const auto bytes = workspace.download<std::uint8_t>();
    CHECK(std::count(bytes.begin(), bytes.end() - 64, 0xff) < 1024);
    CHECK(std::count(bytes.end() - 64, bytes.end(), 0xff) == 64);
  }
}

TEST_CASE("a workspace that is too small or misaligned is refused before any launch") {
  for (const Backend& backend : Backend::compiled()) {
    INFO(backend.name());
    const Kernel normalize = backend.runtime().parse(normalize_text);
    const Memory x = backend.zeros<float>(100);
    const std::size_t size = normalize.workspace_size({x.tensor(DType::f32)});
    const Memory workspace = backend.zeros<char>(size + 8);
    const auto refusal = [&](std::size_t offset, std::size_t bytes) {
      const CallOptions options{nullptr, static_cast<char*>(workspace.data()) + offset, bytes};
      return message_of<ArgumentError>([&] { normalize({x.tensor(DType::f32)}, options); });
    };
    CHECK(refusal(0, size - 1) ==
          fmt::format("normalize: this call needs {} bytes of workspace, but got {}", size,
                      size - 1));
    CHECK(refusal(8, size) == "normalize: the workspace's address must be a multiple of 16");
    CHECK(backend.runtime().stats().launches == 0);
  }
}

TEST_CASE("scratch of an impossible size is refused") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel k = backend.runtime().parse(
        "kernel k(x: out f32[], size: i64) { scratch s: f32[size, 2] s[0, 0] = 1 x[] = s[0, 0] }");
    const Memory x = backend.zeros<float>(1);
    for (const std::int64_t size : {std::int64_t{-1}, INT64_MAX}) {
      CHECK(message_of<ArgumentError>([&] { k({x.tensor(DType::f32, {}), size}); }) ==
            fmt::format("k: these arguments ask for scratch of shape [{}, 2]", size));
    }
  }
}

TEST_CASE("a requirement that fails for the last member leaves every member as it was") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel fill = backend.runtime().parse(R"(kernel fill(x: out i32[*n], value: each i32) {
      require value > 0, "{} is not positive", value
      each i in n { x[i] = value } })");
    const Memory x = backend.zeros<int>(3);
    const std::vector<Tensor> list = pieces_of(x, DType::i32, {2, 1});
    // The second time finds the host's results from the first.
    for (int attempt = 0; attempt < 2; ++attempt) {
      CHECK(message_of<ArgumentError>([&] { fill({list, std::vector<Value>{4, -5}}); }) ==
            "fill: -5 is not positive (member 1)");
    }
    CHECK(x.download<int>() == std::vector{0, 0, 0});
    fill({list, std::vector<Value>{4, 5}});
    CHECK(x.download<int>() == std::vector{4, 4, 5});
  }
}

}  // namespace
}  // namespace kiln::test::stages_test
