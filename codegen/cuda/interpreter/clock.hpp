// Happens-before, by vector clocks. A warp has one timeline for what it does itself, and one for
// each kind of asynchronous work that it starts. It sees such work only once it has waited for it,
// so that work lands as late as it may.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace kiln::codegen::cuda::interpreter {

struct Stamp {
  std::size_t timeline = 0;
  std::uint32_t time = 0;
};

class Clock {
 public:
  [[nodiscard]] bool has_seen(Stamp stamp) const { return at(stamp).seen >= stamp.time; }
  /// Whether a proxy fence lies between the event and now.
  [[nodiscard]] bool has_fenced(Stamp stamp) const { return at(stamp).fenced >= stamp.time; }

  void see(Stamp stamp) { raise(stamp.timeline, {stamp.time, 0}); }
  void fence() {
    for (Times& times : times_) times.fenced = times.seen;
  }
  void join(const Clock& other) {
    for (std::size_t timeline = other.times_.size(); timeline-- > 0;)
      raise(timeline, other.times_[timeline]);
  }

 private:
  struct Times {
    std::uint32_t seen = 0, fenced = 0;
  };

  [[nodiscard]] Times at(Stamp stamp) const {
    return stamp.timeline < times_.size() ? times_[stamp.timeline] : Times{};
  }
  void raise(std::size_t timeline, Times to) {
    if (timeline >= times_.size()) times_.resize(timeline + 1);
    Times& own = times_[timeline];
    own = {std::max(own.seen, to.seen), std::max(own.fenced, to.fenced)};
  }

  std::vector<Times> times_;
};

}  // namespace kiln::codegen::cuda::interpreter
