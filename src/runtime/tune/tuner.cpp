#include "src/runtime/tune/tuner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <set>

#include "ir/settings.hpp"
#include "src/runtime/cpu/thread_pool.hpp"
#include "src/runtime/interrupt.hpp"
#include "src/runtime/tune/rehearsal.hpp"

namespace kiln::runtime::tune {
namespace {

constexpr int most_rounds = 4;
/// A smaller gain may be noise.
constexpr double least_gain = 1.02;
/// A candidate that is slower than this at first is not timed again.
constexpr double hopeless = 1.15;

struct Candidate {
  ir::Choices choices;
  /// Equal for choices that make no difference to this call.
  std::string code;
  std::optional<Kernel> kernel;
  std::string problem;
};

/// Losers are neither cached, recorded nor logged.
Options without_traces(const Options& options) {
  return {.threads = options.threads,
          .lower_as = options.lower_as,
          .libcuda = options.libcuda,
          .libnvrtc = options.libnvrtc,
          .libllvm = options.libllvm,
          .on_message = [](std::string_view /*remarks, and that there is no cache*/) {}};
}

/// An Error is that candidate's problem.
void work_on_each(std::vector<Candidate>& candidates, const std::function<void(Candidate&)>& work) {
  std::atomic<std::size_t> next = 0;
  cpu::parallel_for(cpu::available_threads(), 0,
                    [&](std::int64_t /*first*/, std::int64_t /*last*/) {
                      for (std::size_t i = next++; i < candidates.size(); i = next++) {
                        try {
                          if (candidates[i].problem.empty()) work(candidates[i]);
                        } catch (const std::exception& error) {
                          const std::string_view what = error.what();
                          candidates[i].problem = what.substr(0, what.find('\n'));
                        }
                        throw_if_interrupted();
                      }
                    });
}

class Tuner {
 public:
  Tuner(const LoadedKernel& kernel, Kernel::Arguments arguments, const signature::Call& call,
        const OpenDevice& device)
      : kernel_(kernel.ir()),
        aimed_(kernel.engine().compiler.aim(kernel_, call.specialization(0),
                                            device.describe().target)),
        runtime_(without_traces(kernel.engine().options)),
        best_{.kernel = Access::wrap(runtime_, kernel_)},
        rehearsal_(*best_.kernel, arguments, call, runtime_, device),
        seen_{code_of(kernel_)} {}

  Tuning run() {
    const Kernel defaults = *best_.kernel;
    for (int round = 0; round < most_rounds && improve(); ++round) {
    }
    const auto [seconds, default_seconds] = race(*best_.kernel, defaults);
    if (default_seconds / seconds < least_gain) best_.choices.clear();
    result_.settings = ir::to_text(best_.choices);
    result_.default_seconds = default_seconds.count();
    result_.seconds = (best_.choices.empty() ? default_seconds : seconds).count();
    for (Tuning::Trial& trial : result_.trials) trial.seconds *= result_.default_seconds;
    return std::move(result_);
  }

 private:
  [[nodiscard]] std::string code_of(const ir::Kernel& kernel) const {
    codegen::Generated generated =
        Compilation{kernel, aimed_.specialization, aimed_.target}.generate();
    for (const codegen::Launch& launch : generated.plan.launches)
      generated.source +=
          fmt::format(" {} {} {}", launch.threads, launch.cluster_size, launch.is_persistent);
    return cache::digest(generated.source);
  }

  [[nodiscard]] std::vector<Candidate> neighbours() const {
    std::vector<Candidate> candidates;
    for (const auto& [name, values] : settings_of(kernel_)) {
      for (const int value : values) {
        candidates.push_back({best_.choices});
        candidates.back().choices[name] = value;
      }
    }
    return candidates;
  }

  /// Medians of turns, since a card slows as it heats.
  [[nodiscard]] std::pair<Seconds, Seconds> race(const Kernel& a, const Kernel& b) const {
    std::vector<std::pair<Seconds, Seconds>> turns(5);
    for (std::size_t i = 0; i < turns.size(); ++i) {
      if (i % 2 == 0) turns[i].first = rehearsal_.time(a);
      turns[i].second = rehearsal_.time(b);
      if (i % 2 == 1) turns[i].first = rehearsal_.time(a);
    }
    std::ranges::sort(turns, {}, [](const auto& turn) { return turn.first / turn.second; });
    return turns[turns.size() / 2];
  }

  bool improve() {
    std::vector<Candidate> candidates = neighbours();
    work_on_each(candidates,
                 [&](Candidate& c) { c.code = code_of(with_choices(kernel_, c.choices)); });
    std::erase_if(candidates, [&](const Candidate& c) {
      return c.problem.empty() && !seen_.insert(c.code).second;
    });
    work_on_each(candidates, [&](Candidate& c) {
      c.kernel = Access::wrap(runtime_, with_choices(kernel_, c.choices));
      c.kernel->prepare(rehearsal_.arguments());
    });

    const Candidate* winner = nullptr;
    double gain = least_gain;
    for (Candidate& c : candidates) {
      if (c.problem.empty()) c.problem = rehearsal_.fault_of(*c.kernel);
      Tuning::Trial& trial =
          result_.trials.emplace_back(Tuning::Trial{ir::to_text(c.choices), 0, c.problem});
      if (!c.problem.empty()) continue;
      std::pair times(rehearsal_.time(*c.kernel), rehearsal_.time(*best_.kernel));
      if (times.first / times.second < hopeless) times = race(*c.kernel, *best_.kernel);
      // Until the search ends, as a share of the defaults' time.
      trial.seconds = times.first / times.second * best_share_;
      if (times.second / times.first <= gain) continue;
      gain = times.second / times.first;
      winner = &c;
    }
    if (winner == nullptr) return false;
    best_ = *winner;
    best_share_ /= gain;
    return true;
  }

  const ir::Kernel& kernel_;
  Compilation aimed_;
  Runtime runtime_;
  Candidate best_;
  double best_share_ = 1;
  Rehearsal rehearsal_;
  std::set<std::string> seen_;
  Tuning result_;
};

}  // namespace

Tuning search(const LoadedKernel& kernel, Kernel::Arguments arguments,
              const signature::Call& call) {
  const OpenDevice& device = kernel.engine().devices.open(call.device);
  const auto scope = device.make_current();
  return Tuner(kernel, arguments, call, device).run();
}

}  // namespace kiln::runtime::tune
