#include <random>
#include <span>

#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::summation_test {
namespace {

/// The sum of a tree with `leaves` leaves, of which `values` are the first.
float tree_sum(std::span<const float> values, std::size_t leaves) {
  if (values.empty()) return -0.0F;
  if (leaves == 1) return values[0];
  const std::size_t left = std::min(values.size(), leaves / 2);
  return tree_sum(values.first(left), leaves / 2) + tree_sum(values.subspan(left), leaves / 2);
}

TEST_CASE("a sum over a list takes the order that docs/numerics.md gives") {
  // The second member has more chunks than there are accumulators.
  const std::vector<std::int64_t> sizes{5000, 1100 * 2048 + 3, 0, 17};
  std::mt19937 random;
  std::vector<float> all;
  std::vector<float> accumulators(1024, -0.0F);
  std::size_t chunks = 0;
  for (const std::int64_t size : sizes) {
    for (std::int64_t first = 0; first < size; first += 2048) {
      std::vector<float> chunk(std::min<std::int64_t>(size - first, 2048));
      for (float& value : chunk) value = static_cast<float>(static_cast<std::int32_t>(random()));
      accumulators[chunks++ % 1024] += tree_sum(chunk, 2048);
      all.insert(all.end(), chunk.begin(), chunk.end());
    }
  }

  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Memory x = backend.upload(all);
    const Memory result = backend.zeros<float>(1);
    std::vector<Tensor> members;
    std::int64_t offset = 0;
    for (const std::int64_t size : sizes) {
      members.push_back(x.tensor(DType::f32, {size}, offset));
      offset += size;
    }
    backend.runtime().parse(R"(
      kernel add_up(x: f32[*n], result: out f32[]) {
        each i in n { reduce total = sum(x[i]) }
        result[] = total
      })")({members, result.tensor(DType::f32, {})});
    CHECK(result.download<float>()[0] == tree_sum(accumulators, 1024));
  }
}

}  // namespace
}  // namespace kiln::test::summation_test
