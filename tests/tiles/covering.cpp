#include "tests/tiles/covering.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <set>

namespace kiln::test {
namespace {

constexpr int open = -1;

class Covering {
 public:
  Covering(const std::vector<Factor>& factors, const Compatible& compatible)
      : factors_(factors), compatible_(compatible), count_(static_cast<int>(factors.size())) {
    for (int b = 0; b < count_; ++b) {
      for (int a = 0; a < b; ++a) {
        for (int i = 0; i < factors[a].choices * factors[b].choices; ++i) {
          const auto [x, y] = std::div(i, factors[b].choices);
          if (compatible({a, x}, {b, y})) missing_.insert({a, x, b, y});
        }
      }
    }
  }

  std::vector<Row> run() {
    while (!missing_.empty()) {
      const auto [a, x, b, y] = *missing_.begin();
      Row row(count_, open);
      row[a] = x;
      row[b] = y;
      add_best_completion(row);
      row = rows_.back();
      for (int i = 0; i < count_; ++i) row[i] = factors_[i].is_free ? open : row[i];
      add_best_completion(row);
    }
    return rows_;
  }

 private:
  /// The missing pairs that the choice makes with the row's others, or -1 if it clashes with one.
  [[nodiscard]] int gain(const Row& row, Choice choice) const {
    int total = 0;
    for (int i = 0; i < count_; ++i) {
      if (row[i] == open) continue;
      const Choice a = i < choice.factor ? Choice{i, row[i]} : choice;
      const Choice b = i < choice.factor ? choice : Choice{i, row[i]};
      if (!compatible_(a, b)) return -1;
      total += missing_.contains({a.factor, a.value, b.factor, b.value}) ? 1 : 0;
    }
    return total;
  }

  int complete(Row& row) {
    std::vector<int> order(count_);
    std::iota(order.begin(), order.end(), 0);
    for (int i = 1; i < count_; ++i) std::swap(order[i], order[random_() % (i + 1)]);
    int total = 0;
    for (const int factor : order) {
      if (row[factor] != open) continue;
      std::vector<int> gains(factors_[factor].choices);
      for (int value = 0; value < std::ssize(gains); ++value) {
        gains[value] = gain(row, {factor, value});
      }
      const auto best = std::max_element(gains.begin(), gains.end());
      row[factor] = static_cast<int>(best - gains.begin());
      total += *best;
    }
    return total;
  }

  void add_best_completion(const Row& partial) {
    Row best;
    int most = -1;
    for (int attempt = 0; attempt < 20; ++attempt) {
      Row row = partial;
      if (const int total = complete(row); total > most) {
        most = total;
        best = row;
      }
    }
    const std::size_t before = missing_.size();
    for (int b = 0; b < count_; ++b) {
      for (int a = 0; a < b; ++a) missing_.erase({a, best[a], b, best[b]});
    }
    if (missing_.size() < before) rows_.push_back(best);
  }

  const std::vector<Factor>& factors_;
  const Compatible& compatible_;
  int count_;
  std::set<std::array<int, 4>> missing_;
  std::vector<Row> rows_;
  std::mt19937 random_;
};

}  // namespace

std::vector<Row> cover_pairs(const std::vector<Factor>& factors, const Compatible& compatible) {
  return Covering(factors, compatible).run();
}

}  // namespace kiln::test
