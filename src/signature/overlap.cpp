#include "src/signature/overlap.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <span>

namespace kiln::signature {
namespace {

/// Stands for `stride` times any whole number from 0 to `most`.
struct Term {
  std::int64_t stride = 0, most = 0;
};

/// Terms from the largest stride down.
class Terms {
 public:
  void add(const Tensor& tensor, std::int64_t unit) {
    for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
      if (tensor.shape()[axis] == 1) continue;
      terms_[count_++] = {std::abs(tensor.strides()[axis]) * unit, tensor.shape()[axis] - 1};
    }
    std::sort(terms_.begin(), terms_.begin() + count_,
              [](Term a, Term b) { return a.stride > b.stride; });
  }

  void merge_equal_strides() {
    std::size_t kept = 0;
    for (const Term term : all()) {
      if (kept > 0 && terms_[kept - 1].stride == term.stride) {
        terms_[kept - 1].most += term.most;
      } else if (term.stride > 0) {
        terms_[kept++] = term;
      }
    }
    count_ = kept;
  }

  std::span<Term> all() { return {terms_.data(), count_}; }

 private:
  std::array<Term, 2 * Tensor::max_rank> terms_;
  std::size_t count_ = 0;
};

std::int64_t reach_of(std::span<const Term> terms) {
  std::int64_t reach = 0;
  for (const Term term : terms) reach += term.stride * term.most;
  return reach;
}

/// Whether the terms can add up to something from `low` to `high`.
bool can_sum_to(std::span<const Term> terms, std::int64_t low, std::int64_t high, int& budget) {
  if (high < 0 || low > reach_of(terms)) return false;
  if (low <= 0 || --budget < 0) return true;
  std::int64_t divisor = 0;
  for (const Term term : terms) divisor = std::gcd(divisor, term.stride);
  if (high / divisor * divisor < low) return false;
  const auto [stride, most] = terms.front();
  const std::span<const Term> rest = terms.subspan(1);
  const std::int64_t least = std::max<std::int64_t>(low - reach_of(rest) + stride - 1, 0) / stride;
  for (std::int64_t times = std::min(most, high / stride); times >= least; --times) {
    if (can_sum_to(rest, low - times * stride, high - times * stride, budget)) return true;
  }
  return false;
}

constexpr int search_budget = 1 << 18;

}  // namespace

Footprint strided_footprint_of(const Tensor& tensor) {
  const auto size = static_cast<std::int64_t>(size_of(tensor.dtype()));
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data());
  Footprint result{address, address + size, &tensor};
  for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
    const std::int64_t span = (tensor.shape()[axis] - 1) * tensor.strides()[axis] * size;
    (span < 0 ? result.begin : result.end) += span;
  }
  return result;
}

// Two indices meet if some step forward along one axis is undone by steps, either way, along the
// axes of smaller stride.
bool overlaps_itself(const Tensor& tensor) {
  Terms terms;
  terms.add(tensor, 1);
  const std::span<Term> axes = terms.all();
  if (!axes.empty() && axes.back().stride == 0) return true;
  int budget = search_budget;
  std::int64_t inner_reach = 0;
  for (std::size_t axis = axes.size(); axis-- > 0;) {
    const auto [stride, most] = axes[axis];
    axes[axis].most = most - 1;
    if (can_sum_to(axes.subspan(axis), inner_reach - stride, inner_reach - stride, budget))
      return true;
    axes[axis].most = 2 * most;
    inner_reach += stride * most;
  }
  return false;
}

// Counting up from the start of `a` and down from the end of `b` makes every term positive.
bool overlap(const Footprint& a, const Footprint& b) {
  const auto size_a = static_cast<std::int64_t>(size_of(a.tensor->dtype()));
  const auto size_b = static_cast<std::int64_t>(size_of(b.tensor->dtype()));
  Terms terms;
  terms.add(*a.tensor, size_a);
  terms.add(*b.tensor, size_b);
  terms.merge_equal_strides();
  const std::int64_t last = static_cast<std::int64_t>(b.end - a.begin) - 1;
  int budget = search_budget;
  return can_sum_to(terms.all(), last - (size_a - 1) - (size_b - 1), last, budget);
}

}  // namespace kiln::signature
