#include <cstdint>

#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::philox_test {
namespace {

using Words = std::vector<std::uint32_t>;

TEST_CASE("philox4x32 gives the known answers that its authors publish with Random123") {
  const Words counters{0,   0,   0,          0,          ~0U,        ~0U,
                       ~0U, ~0U, 0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344};
  const Words keys{0, 0, ~0U, ~0U, 0xa4093822, 0x299f31d0};
  const Words answers{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8, 0x408f276d, 0x41c83b0e,
                      0xa20bc7c6, 0x6d5451fd, 0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1};
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Memory state = backend.upload(counters);
    const Memory key = backend.upload(keys);
    const Memory words = backend.zeros<std::uint32_t>(answers.size());
    backend.runtime().parse(R"(
      import random
      kernel draw(c: u32[n, 4], k: u32[n, 2], w: out u32[n, 4]) {
        each i in n {
          w[i, 0], w[i, 1], w[i, 2], w[i, 3] =
              philox4x32(c[i, 0], c[i, 1], c[i, 2], c[i, 3], k[i, 0], k[i, 1])
        }
      })")({state.tensor(DType::u32, {3, 4}), key.tensor(DType::u32, {3, 2}),
            words.tensor(DType::u32, {3, 4})});
    CHECK(words.download<std::uint32_t>() == answers);
  }
}

TEST_CASE("uniform reaches 0 and stays below 1") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Memory bits = backend.upload(Words{0, 255, 256, 0x80000000, 0xffffffff});
    const Memory values = backend.zeros<float>(5);
    backend.runtime().parse(R"(
      import random
      kernel draw(bits: u32[*n], x: out f32[*n]) { each i in n { x[i] = uniform(bits[i]) } })")(
        {bits.tensor(DType::u32), values.tensor(DType::f32)});
    CHECK(values.download<float>() == std::vector<float>{0, 0, 0x1p-24, 0.5, 1 - 0x1p-24});
  }
}

}  // namespace
}  // namespace kiln::test::philox_test
