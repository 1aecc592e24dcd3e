// The layouts of DeepSpeed's sparsity configs.
#include <fmt/format.h>

#include <algorithm>
#include <random>

#include "kiln/error.hpp"
#include "kiln/sparse.hpp"
#include "src/sparse/units.hpp"

namespace kiln::sparse {
namespace {

void require_at_least(std::int64_t least, std::int64_t value, std::string_view what) {
  if (value >= least) return;
  throw ArgumentError(fmt::format("{} must be at least {}, but is {}", what, least, value));
}

void require_one_direction(bool unidirectional, bool global_rows) {
  if (unidirectional && global_rows) {
    throw ArgumentError("horizontal global attention must be bidirectional");
  }
}

/// Floyd's sampling, since the standard leaves the choices of std::sample open.
Sampler sampler_for(std::int64_t head) {
  return [random = std::mt19937_64(head)](std::int64_t range, std::int64_t count) mutable {
    std::vector<std::int64_t> chosen;
    for (std::int64_t last = range - count; last < range; ++last) {
      const auto pick = static_cast<std::int64_t>(random() % (last + 1));
      chosen.push_back(std::ranges::count(chosen, pick) == 0 ? pick : last);
    }
    return chosen;
  };
}

class Painter {
 public:
  Painter(std::int64_t size, std::int64_t head, Sampler sampler)
      : size_(size), head_(head), sampler_(std::move(sampler)), live_(size * size) {}

  std::vector<std::uint8_t> result() && { return std::move(live_); }

  void operator()(const Dense& /*rule*/) { fill(0, size_, 0, size_); }

  void operator()(const Fixed& rule) {
    const std::int64_t window = rule.local_blocks, width = rule.global_blocks;
    require_at_least(1, window, "the number of local blocks");
    require_at_least(1, width, "the number of global blocks");
    require_at_least(1, rule.global_patterns, "the number of global patterns");
    require_one_direction(rule.unidirectional, rule.global_rows);
    if (window % width != 0) {
      throw ArgumentError(fmt::format("the {} local blocks are no multiple of the {} global blocks",
                                      window, width));
    }
    if (rule.global_patterns > window / width) {
      throw ArgumentError(
          fmt::format("{} global patterns of {} blocks do not fit in {} local blocks",
                      rule.global_patterns, width, window));
    }
    windows({window}, rule.unidirectional);
    const std::int64_t offset = window - (1 + head_ % rule.global_patterns) * width;
    for (std::int64_t first = 0; first < size_; first += window) {
      const std::int64_t start = std::min(first + offset, size_ - width);
      global(start, start + width, rule.unidirectional, rule.global_rows);
    }
  }

  void operator()(const Variable& rule) {
    require_one_direction(rule.unidirectional, rule.global_rows);
    require_at_least(1, std::ssize(rule.windows), "the number of local windows");
    for (const std::int64_t window : rule.windows) require_at_least(1, window, "a local window");
    // As in DeepSpeed, these may lie ahead even when the rule is unidirectional.
    scatter(rule.random_blocks, false);
    windows(rule.windows, rule.unidirectional);
    globals(rule.globals, rule.unidirectional, rule.global_rows);
  }

  void operator()(const BigBird& rule) {
    require_within(rule.global_blocks, "the number of global blocks");
    slide(rule.window_blocks);
    scatter(rule.random_blocks, rule.unidirectional);
    global(0, rule.global_blocks, false, true);
    if (rule.unidirectional) clear_ahead();
  }

  void operator()(const Longformer& rule) {
    slide(rule.window_blocks);
    globals(rule.globals, false, true);
    if (rule.unidirectional) clear_ahead();
  }

  void operator()(const SlidingWindow& rule) {
    slide(rule.window_blocks);
    if (rule.unidirectional) clear_ahead();
  }

 private:
  void require_within(std::int64_t blocks, std::string_view what) const {
    require_at_least(0, blocks, what);
    if (size_ == 0 || blocks <= size_) return;
    throw ArgumentError(fmt::format("{} is {}, but a row has only {} blocks", what, blocks, size_));
  }

  void fill(std::int64_t top, std::int64_t bottom, std::int64_t left, std::int64_t right) {
    for (std::int64_t row = top; row < bottom; ++row) {
      std::fill_n(live_.begin() + row * size_ + left, std::max<std::int64_t>(right - left, 0), 1);
    }
  }

  void clear_ahead() {
    for (std::int64_t row = 0; row < size_; ++row) {
      std::fill_n(live_.begin() + row * size_ + row + 1, size_ - row - 1, 0);
    }
  }

  void windows(const std::vector<std::int64_t>& sizes, bool unidirectional) {
    for (std::int64_t first = 0, i = 0; first < size_; ++i) {
      const auto end = first + std::min(sizes[std::min(i, std::ssize(sizes) - 1)], size_ - first);
      for (std::int64_t row = first; row < end; ++row) {
        fill(row, row + 1, first, unidirectional ? row + 1 : end);
      }
      first = end;
    }
  }

  void slide(std::int64_t window) {
    require_within(window, "the number of sliding window blocks");
    for (std::int64_t row = 0; row < size_; ++row) {
      fill(row, row + 1, std::max<std::int64_t>(row - window / 2, 0),
           std::min(row + window / 2 + 1, size_));
    }
  }

  void scatter(std::int64_t count, bool behind) {
    require_within(count, "the number of random blocks");
    for (std::int64_t row = 0; row < size_ && count > 0; ++row) {
      const std::int64_t range = behind ? row + 1 : size_;
      for (const std::int64_t column : sampler_(range, std::min(count, range))) {
        if (column < 0 || column >= range) {
          throw ArgumentError(
              fmt::format("the sampler gave {}, which is not from 0 to {}", column, range - 1));
        }
        fill(row, row + 1, column, column + 1);
      }
    }
  }

  /// The bounds are those of a Python slice.
  void global(std::int64_t start, std::int64_t end, bool from_own_row, bool with_rows) {
    for (std::int64_t* bound : {&start, &end}) {
      *bound = std::clamp<std::int64_t>(*bound < 0 ? *bound + size_ : *bound, 0, size_);
    }
    fill(from_own_row ? start : 0, size_, start, end);
    if (with_rows) fill(start, end, 0, size_);
  }

  void globals(const Globals& ranges, bool from_own_row, bool with_rows) {
    const auto& [starts, ends] = ranges;
    if (ends && ends->size() != starts.size()) {
      throw ArgumentError(fmt::format("the global blocks have {} starts, but {} ends",
                                      starts.size(), ends->size()));
    }
    for (std::size_t i = 0; i < starts.size(); ++i) {
      if (ends && starts[i] >= (*ends)[i]) {
        throw ArgumentError(
            fmt::format("global blocks that start at {} cannot end at {}", starts[i], (*ends)[i]));
      }
      const std::int64_t next = starts[i] == -1 ? size_ : std::min(starts[i], size_) + 1;
      global(starts[i], ends ? (*ends)[i] : next, from_own_row, with_rows);
    }
  }

  std::int64_t size_, head_;
  Sampler sampler_;
  std::vector<std::uint8_t> live_;
};

}  // namespace

std::vector<std::uint8_t> live_blocks(const Rule& rule, std::int64_t size, std::int64_t head,
                                      const Sampler& sampler) {
  require_at_least(0, head, "the head");
  if (size < 0 || size >= no_unit) {
    throw ArgumentError(fmt::format("a layout must have from 0 to 2^22 - 1 rows, not {}", size));
  }
  Painter painter(size, head, sampler ? sampler : sampler_for(head));
  std::visit(painter, rule);
  return std::move(painter).result();
}

}  // namespace kiln::sparse
