#include <algorithm>
#include <array>

#include "src/runtime/loaded_kernel.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::attention_variants_test {
namespace {

/// How many keys attention has over all dense calls whose sizes are `least` or more.
std::size_t variants_from(std::int64_t least, bool has_bias_and_mask) {
  const Kernel attention = Runtime(Options{}).kernel("attention");
  std::vector<ir::Specialization> seen;
  const auto note = [&](std::int64_t batch, std::int64_t heads, std::int64_t q_len,
                        std::int64_t k_len) {
    const Tensor q(nullptr, DType::bf16, {batch, heads, q_len, 80});
    const Tensor k(nullptr, DType::bf16, {batch, 1, k_len, 80});
    const Tensor lse(nullptr, DType::f32, {batch, heads, q_len});
    const Tensor bias(nullptr, DType::f32, {batch, heads, q_len, k_len});
    const Tensor mask(nullptr, DType::boolean, {1, 1, q_len, k_len});
    std::vector<Argument> arguments{q, k, k, q, lse};
    if (has_bias_and_mask) arguments.insert(arguments.end(), {{"bias", bias}, {"mask", mask}});
    signature::Call call;
    runtime::Access::of(attention).signature().bind(arguments, signature::Purpose::describe, call);
    if (std::ranges::count(seen, call.groups.front()) == 0) seen.push_back(call.groups.front());
  };
  constexpr std::array lengths{0, 1, 2, 7, 8, 9, 64, 100, 256, 1001, 1 << 20};
  for (const std::int64_t batch : {least, least + 1, least + 2, least + 200}) {
    for (std::int64_t heads = least; heads < 4; ++heads) {
      for (const int q_len : lengths) {
        for (const int k_len : lengths) {
          if (std::min(q_len, k_len) >= least) note(batch, heads, q_len, k_len);
        }
      }
    }
  }
  return seen.size();
}

TEST_CASE("lengths give attention no more variants than the manual says") {
  CHECK(variants_from(1, false) == 6);
  CHECK(variants_from(1, true) == 15);
  CHECK(variants_from(0, false) <= 24);
  CHECK(variants_from(0, true) <= 48);
}

}  // namespace
}  // namespace kiln::test::attention_variants_test
