#include "src/signature/conflict.hpp"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <limits>
#include <numeric>

namespace kiln::signature {
namespace {

/// Larger than any address or extent, so the first axis of a box is the plain range of addresses.
constexpr std::uint64_t no_modulus = std::uint64_t{1} << 62;

/// Trying every pair of so few is quicker than making their boxes.
constexpr std::size_t few = 8;

/// In bytes, and 0 for an axis that leads nowhere.
std::uint64_t stride_of(const Tensor& tensor, std::size_t axis) {
  return tensor.shape()[axis] == 1 ? 0 : std::abs(tensor.strides()[axis]) * size_of(tensor.dtype());
}

}  // namespace

ConflictSearch::Conflict ConflictSearch::find(std::span<Footprint> all) {
  std::sort(all.begin(), all.end(), starts_before);
  for (auto first = all.begin(); first != all.end();) {
    auto last = first + 1;
    for (std::uintptr_t end = first->end; last != all.end() && last->begin < end; ++last)
      end = std::max(end, last->end);
    if (last - first > 1) {
      if (const Conflict found = find_in({first, last})) return found;
    }
    first = last;
  }
  return std::nullopt;
}

ConflictSearch::Conflict ConflictSearch::find_in(std::span<const Footprint> cluster) {
  if (cluster.size() <= few) {
    for (auto a = cluster.begin(); a != cluster.end(); ++a) {
      for (auto b = a + 1; b != cluster.end(); ++b) {
        if (conflict(*a, *b)) return {{&*a, &*b}};
      }
    }
    return std::nullopt;
  }
  if (std::ranges::none_of(cluster, &Footprint::is_written)) return std::nullopt;
  choose_moduli(cluster);
  views_.clear();
  written_.clear();
  others_.clear();
  for (const Footprint& footprint : cluster) views_.push_back({&footprint, box_of(footprint)});
  for (const View& view : views_) {
    others_.push_back(&view);
    if (view.footprint->is_written) written_.push_back(&view);
  }
  return bisect(written_, others_);
}

// Any choice gives the right answer. The commonest strides tell the most views apart, and common
// divisors do so for views that step over the same rows at different rates.
void ConflictSearch::choose_moduli(std::span<const Footprint> cluster) {
  strides_.clear();
  std::uint64_t divisor = 0;
  for (const Footprint& footprint : cluster) {
    const Tensor& tensor = *footprint.tensor;
    if (tensor.is_contiguous()) continue;
    std::uint64_t outermost = 0;
    for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
      const std::uint64_t stride = stride_of(tensor, axis);
      if (stride > size_of(tensor.dtype())) strides_.push_back(stride);
      outermost = std::max(outermost, stride);
    }
    divisor = std::gcd(divisor, outermost);
  }
  std::ranges::sort(strides_);
  counts_.clear();
  for (const std::uint64_t stride : strides_) {
    if (counts_.empty() || counts_.back().second != stride) counts_.emplace_back(0, stride);
    ++counts_.back().first;
  }
  std::ranges::sort(counts_, std::greater());

  moduli_.assign(1, no_modulus);
  const auto add = [&](std::uint64_t modulus) {
    if (modulus > 1 && moduli_.size() < most_axes && std::ranges::count(moduli_, modulus) == 0)
      moduli_.push_back(modulus);
  };
  add(divisor);
  if (counts_.size() > 1) add(std::gcd(counts_[0].second, counts_[1].second));
  for (const auto& [count, stride] : counts_) add(stride);
}

ConflictSearch::Box ConflictSearch::box_of(const Footprint& footprint) const {
  const Tensor& tensor = *footprint.tensor;
  Box box;
  for (std::size_t i = 0; i < moduli_.size(); ++i) {
    const std::uint64_t modulus = moduli_[i];
    std::uint64_t extent = size_of(tensor.dtype());
    for (std::size_t axis = 0; axis < tensor.rank(); ++axis)
      extent += (tensor.shape()[axis] - 1) * (stride_of(tensor, axis) % modulus);
    const std::uint64_t low = footprint.begin % modulus;
    box[i] = {low, low + std::min(extent, modulus)};
  }
  return box;
}

bool ConflictSearch::meet(const Box& a, const Box& b) const {
  for (std::size_t i = 0; i < moduli_.size(); ++i) {
    const auto [first, second] =
        a[i].low <= b[i].low ? std::pair(a[i], b[i]) : std::pair(b[i], a[i]);
    if (second.low >= first.high && second.high <= first.low + moduli_[i]) return false;
  }
  return true;
}

// Halves the written views along the axis on which they are most spread out for their size, and
// takes into each half only the others that meet its bounding box.
ConflictSearch::Conflict ConflictSearch::bisect(Views written, Views others) {
  Box bounds;
  std::size_t best_axis = 0;
  double best_spread = 0;
  for (std::size_t i = 0; i < moduli_.size(); ++i) {
    Range& range = bounds[i] = {.low = std::numeric_limits<std::uint64_t>::max()};
    double extents = 0;
    std::uint64_t last_start = 0;
    for (const View* view : written) {
      const auto [low, high] = view->box[i];
      range = {std::min(range.low, low), std::max(range.high, high)};
      last_start = std::max(last_start, low);
      extents += static_cast<double>(high - low);
    }
    const double spread = static_cast<double>(last_start - range.low) / extents;
    if (spread <= best_spread) continue;
    best_spread = spread;
    best_axis = i;
  }
  comparisons_ += others.size();
  const auto near_end = std::partition(others.begin(), others.end(),
                                       [&](const View* view) { return meet(view->box, bounds); });
  others = {others.begin(), near_end};

  if (written.size() == 1) {
    const Footprint* own = written[0]->footprint;
    for (const View* other : others) {
      if (other->footprint != own && conflict(*own, *other->footprint))
        return {{std::min(own, other->footprint), std::max(own, other->footprint)}};
    }
    return std::nullopt;
  }
  const std::size_t half = written.size() / 2;
  std::ranges::nth_element(written, written.begin() + static_cast<std::ptrdiff_t>(half), {},
                           [&](const View* view) { return view->box[best_axis].low; });
  const Conflict found = bisect(written.first(half), others);
  return found ? found : bisect(written.subspan(half), others);
}

}  // namespace kiln::signature
