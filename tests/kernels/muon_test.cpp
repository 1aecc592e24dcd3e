#include <array>
#include <deque>

#include "tests/kernels/fixture.hpp"

namespace kiln::test::muon_test {
namespace {

/// What a step of the iteration makes of a singular value.
double iterated(double x) { return 3.4445 * x - 4.775 * std::pow(x, 3) + 2.0315 * std::pow(x, 5); }

TEST_CASE("muon moves each matrix of a list along its gradient's singular vectors") {
  constexpr std::array<std::array<std::int64_t, 2>, 2> shapes{{{4, 8}, {16, 4}}};
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    std::deque<Memory> memory;
    std::array<std::vector<Tensor>, 3> lists;
    // Each gradient has the singular values 1, 1, 1 and 1, on a shifted diagonal.
    const auto is_set = [](std::int64_t i, std::int64_t columns) {
      return i / columns < 4 && i % columns == (i / columns + 1) % 4;
    };
    for (const auto [rows, columns] : shapes) {
      std::vector<float> gradient(rows * columns);
      for (std::int64_t i = 0; i < rows * columns; ++i) gradient[i] = is_set(i, columns) ? 1 : 0;
      const std::array contents{std::vector<float>(gradient.size(), 1), gradient,
                                std::vector<float>(gradient.size())};
      for (std::size_t k = 0; k < lists.size(); ++k) {
        memory.push_back(backend.upload(contents[k]));
        lists[k].push_back(memory.back().tensor(DType::f32, {rows, columns}));
      }
    }
    backend.runtime().kernel("muon")({lists[0], lists[1], lists[2], {"lr", 0.5}, {"steps", 1}});
    for (std::size_t member = 0; member < shapes.size(); ++member) {
      const auto [rows, columns] = shapes[member];
      const double rate = rows > columns ? 1 : 0.5;
      const std::vector<float> p = memory[3 * member].download<float>();
      const std::vector<float> m = memory[3 * member + 2].download<float>();
      for (std::int64_t i = 0; i < rows * columns; ++i) {
        const bool moves = is_set(i, columns);
        CHECK(std::abs(p[i] - (0.95 - (moves ? rate * iterated(0.5) : 0))) < (moves ? 0.01 : 1e-6));
        CHECK(std::abs(m[i] - (moves ? 0.05 : 0)) < 1e-7);
      }
    }
  }
}

}  // namespace
}  // namespace kiln::test::muon_test
