// Timing that a warming card or a busy neighbour cannot tilt toward either side.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "tools/cli/call.hpp"
#include "tools/cli/placed_call.hpp"
#include "tools/cli/processor.hpp"

namespace kiln::cli {

Seconds median(std::vector<Seconds> samples);

struct Medians {
  Seconds subject;
  Seconds peer;
};

using Sampler = std::function<Seconds()>;

/// Takes `rounds` samples of each, starting with the peer, and swaps the order in every round.
Medians alternate(int rounds, const Sampler& subject, const Sampler& peer);

/// One call beside a plain copy that moves as many bytes, reads and writes counted.
struct Bandwidth {
  std::uint64_t bytes = 0;
  Seconds call_time;
  Seconds copy_time;

  [[nodiscard]] double call_gb_per_second() const { return gigabytes() / call_time.count(); }
  [[nodiscard]] double copy_gb_per_second() const { return gigabytes() / copy_time.count(); }
  [[nodiscard]] double percent_of_copy() const { return 100 * (copy_time / call_time); }
  [[nodiscard]] double gigabytes() const { return static_cast<double>(bytes) / 1e9; }
};

/// Calls the kernel many times over on the same tensors.
Bandwidth measure_bandwidth(const Call& call, const PlacedCall& placed, const Processor& processor);

}  // namespace kiln::cli
