#pragma once

#include <concepts>
#include <cstdint>

namespace kiln::runtime::cpu {

/// How many threads the process can keep busy, given its CPU affinity and its cgroups' quotas.
/// Measured on first use, and again after a fork.
int available_threads();

/// Refers to a callable that handles the items from `first` up to, but not including, `last`.
class Body {
 public:
  template <std::invocable<std::int64_t, std::int64_t> Callable>
  Body(const Callable& callable)
      : callable_(&callable), call_([](const void* erased, std::int64_t first, std::int64_t last) {
          (*static_cast<const Callable*>(erased))(first, last);
        }) {}

  void operator()(std::int64_t first, std::int64_t last) const { call_(callable_, first, last); }

 private:
  const void* callable_;
  void (*call_)(const void*, std::int64_t, std::int64_t);
};

/// Covers the items 0 to `count` - 1 once each, in contiguous runs, on at most `max_threads`
/// threads (0 for all available), the caller's among them. Workers run in the default float
/// environment; the caller sets its own. They share the caller's Interrupt. A call never waits for
/// a worker that another call is using, and takes it on once it is free. If `body` throws, runs not
/// yet begun are dropped and the first exception is rethrown here.
void parallel_for(std::int64_t count, int max_threads, Body body);

}  // namespace kiln::runtime::cpu
