#include <algorithm>
#include <cmath>
#include <random>

#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::quantizer_test {
namespace {

constexpr std::size_t block = 256;

constexpr std::string_view quantize = R"(
kernel quantize(x: f32[*n], levels: f32[256], codes: out u8[*n], scales: each out f32[blocks]) {
  each i, block in n by 256 {
    let scale = block_max(abs(x[i]))
    let scaled = select(scale > 0, x[i] / scale, 0)
    var below = 0
    for level in 0..8 {
      let probe = below + (128 >> level)
      if levels[probe] <= scaled { below = probe }
    }
    let above = min(below + 1, 255)
    codes[i] = u8(select(levels[above] - scaled < scaled - levels[below], above, below))
    scales[block] = scale
  }
})";

TEST_CASE("a blockwise 8-bit quantizer needs no built-in") {
  std::vector<float> levels(256);
  for (std::size_t i = 0; i < levels.size(); ++i) levels[i] = std::pow((i - 127.0) / 128, 3);
  std::vector<float> x(20 * block + 77);
  std::mt19937 random;
  // The first block stays all zeros, and the last is partial.
  for (std::size_t i = block; i < x.size(); ++i)
    x[i] = std::normal_distribution<float>(0, i)(random);

  std::vector<float> scales(x.size() / block + 1);
  std::vector<std::uint8_t> codes(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    scales[i / block] = std::max(scales[i / block], std::abs(x[i]));
  }
  for (std::size_t i = 0; i < x.size(); ++i) {
    const float scaled = x[i] == 0 ? 0 : x[i] / scales[i / block];
    const auto is_nearer = [&](float a, float b) {
      return std::abs(a - scaled) < std::abs(b - scaled);
    };
    codes[i] = std::min_element(levels.begin(), levels.end(), is_nearer) - levels.begin();
  }

  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Memory input = backend.upload(x);
    const Memory table = backend.upload(levels);
    const Memory found_codes = backend.zeros<std::uint8_t>(codes.size());
    const Memory found_scales = backend.zeros<float>(scales.size());
    backend.runtime().parse(quantize)({input.tensor(DType::f32), table.tensor(DType::f32),
                                       found_codes.tensor(DType::u8),
                                       found_scales.tensor(DType::f32)});
    CHECK(found_scales.download<float>() == scales);
    CHECK(found_codes.download<std::uint8_t>() == codes);
  }
}

}  // namespace
}  // namespace kiln::test::quantizer_test
