#include "tests/tiles/harness.hpp"

#include <fmt/format.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <mutex>
#include <set>
#include <sstream>
#include <stdexcept>
#include <thread>

#include "src/runtime/cpu/thread_pool.hpp"
#include "src/runtime/cuda/driver.hpp"
#include "src/runtime/engine.hpp"
#include "src/runtime/loaded_kernel.hpp"
#include "tests/support/compilers.hpp"
#include "tests/tiles/scheduled_call.hpp"

namespace kiln::test {
namespace {

using Kind = Backend::Kind;

/// What KILN_TEST_LOWERINGS names, and what it leaves out with a '~'.
class LoweringChoice {
 public:
  LoweringChoice() {
    const char* value = std::getenv("KILN_TEST_LOWERINGS");
    std::istringstream list(value != nullptr ? value : "");
    for (std::string word; std::getline(list, word, ',');) {
      words_.insert(word);
      takes_all_ &= word.starts_with('~');
    }
  }

  /// Says why if it does not. Throws for one that was named and cannot run.
  bool takes(const std::string& name, const std::string& why_not) {
    const bool is_named = words_.erase(name) > 0, is_excluded = words_.erase("~" + name) > 0;
    if (is_named && !why_not.empty()) {
      throw std::runtime_error(fmt::format("KILN_TEST_LOWERINGS asks for {}: {}", name, why_not));
    }
    if (why_not.empty() && !is_excluded && (is_named || takes_all_)) return true;
    note_left_out(name, why_not.empty() ? "KILN_TEST_LOWERINGS leaves it out" : why_not);
    return false;
  }

  /// Comes after every lowering has been offered.
  void check_all_known() const {
    if (words_.empty()) return;
    throw std::runtime_error(
        fmt::format("KILN_TEST_LOWERINGS has '{}', which is no lowering", *words_.begin()));
  }

 private:
  std::set<std::string> words_;
  bool takes_all_ = true;
};

void say(const Lowering& lowering, const std::string& name, std::string_view what) {
  fmt::print("{}: {}: {}\n", lowering.name, name, what.substr(0, what.find('\n')));
  std::fflush(stdout);
}

}  // namespace

std::string attempt(const Lowering& lowering, const std::string& name, const Problem& problem) {
  const Kernel kernel = kernel_of(lowering.runtime, problem.call);
  if (!lowering.scheduled_for.empty()) {
    const ScheduledCall scheduled(kernel, problem.call, lowering.scheduled_for);
    return problem.judge(scheduled.run({.seed = std::hash<std::string>{}(name)}));
  }
  const PlacedCall placed(problem.call, lowering.device());
  kernel.prepare(placed.arguments());
  const auto launch = [&] {
    // A fault spoils the whole context. Taking turns makes the guilty case the first to report it.
    static std::mutex gpu;
    std::unique_lock turn(gpu, std::defer_lock);
    if (lowering.kind == Kind::gpu) turn.lock();
    if (lowering.options.log) say(lowering, name, "running");
    kernel(placed.arguments());
    return placed.outputs();
  };
  Arrays outputs = launch();
  std::string verdict = problem.judge(outputs);
  if (!verdict.empty() || lowering.kind == Kind::interpreter) return verdict;
  placed.reset_outputs();
  const Arrays again = launch();
  if (outputs.erase(problem.unordered) > 0) verdict = problem.judge(again);
  if (verdict.empty()) verdict = difference(outputs, again);
  return verdict.empty() ? verdict : "a second run differs: " + verdict;
}

const std::vector<Lowering>& Lowering::all() {
  static const std::vector<Lowering> lowerings = [] {
    std::vector<Lowering> result = with_scheduled();
    std::erase_if(result, [](const Lowering& each) { return !each.scheduled_for.empty(); });
    return result;
  }();
  return lowerings;
}

const std::vector<Lowering>& Lowering::with_scheduled() {
  static const std::vector<Lowering> lowerings = [] {
    std::vector<Lowering> result;
    LoweringChoice choice;
    // A lowering that this machine lacks comes with the reason.
    const auto add = [&](const char* name, Kind kind, const std::string& why_not,
                         const char* lower_as = "", int level = 0, const char* scheduled_for = "") {
      if (!choice.takes(name, why_not)) return;
      Options options = Options::from_environment();
      options.cache_dir.clear();
      options.interpret = kind == Kind::interpreter;
      options.lower_as = lower_as;
      if (!options.log) options.on_message = [](std::string_view /*that there is no cache*/) {};
      result.push_back({name, kind, options, level, scheduled_for});
    };
    const bool has_gpu = Backend::has_gpu();
    const int sm =
        has_gpu
            ? runtime::cuda::Driver::open(Options::from_environment().libcuda).device(0).target.sm()
            : 0;
    const std::string no_gpu = has_gpu ? "" : "there is no GPU";
    const std::string older_gpu = has_gpu ? "this GPU is no newer" : no_gpu;
    add("GPU", Kind::gpu, no_gpu);
    add("sm_86", Kind::gpu, sm > 86 ? "" : older_gpu, "sm_86");
    add("sm_80", Kind::gpu, sm > 80 ? "" : older_gpu, "sm_80");
    const codegen::Target host = codegen::Target::host_cpu();
    const std::string no_llvm = why_no_compiler(host);
    add("CPU", Kind::cpu, no_llvm);
    add("x86-64-v3", Kind::cpu, host.level > 3 ? no_llvm : "this CPU is no newer", "", 3);
    add("x86-64-v2", Kind::cpu, host.level > 2 ? no_llvm : "this CPU is no newer", "", 2);
    add("interpreter", Kind::interpreter, "");
    add("scheduled-sm_86", Kind::interpreter, "", "", 0, "sm_86");
    add("scheduled-sm_90a", Kind::interpreter, "", "", 0, "sm_90a");
    if (!host.has_amx()) note_left_out("AMX", "this CPU has none");
    choice.check_all_known();
    if (result.empty()) throw std::runtime_error("KILN_TEST_LOWERINGS leaves nothing to run");
    return result;
  }();
  return lowerings;
}

Runtime Lowering::fresh_runtime() const {
  Runtime fresh(options);
  if (older_level > 0) {
    runtime::Access::of(fresh.kernel("softmax"))
        .engine()
        .devices.use_cpu_target({.level = older_level});
  }
  return fresh;
}

const Runtime& reference_runtime() {
  static const Backend backend(Backend::Kind::interpreter);
  return backend.runtime();
}

Kernel kernel_of(const Runtime& runtime, const Call& call) {
  const bool is_text = call.kernel.find('(') != std::string::npos;
  const bool is_derived = call.kernel.find("kernel g = derivative") != std::string::npos;
  return is_text ? runtime.parse(call.kernel, is_derived ? "g" : "") : runtime.kernel(call.kernel);
}

PlacedCall::PlacedCall(const Call& call, Device device) : call_(call) {
  for (const Arrays* arrays : {&call.inputs, &call.outputs}) {
    for (const auto& [name, array] : *arrays) {
      const Memory& memory = memory_.try_emplace(name, device, array.encode()).first->second;
      const Tensor dense(static_cast<std::byte*>(memory.data()) + array.lead(), array.dtype,
                         array.shape, device);
      arguments_.emplace_back(
          name, tensors_.emplace(name, dense.with_strides(array.strides())).first->second);
    }
  }
  for (const auto& [name, value] : call.scalars) arguments_.emplace_back(name, value);
}

void PlacedCall::reset_outputs() const {
  for (const auto& [name, array] : call_.outputs) memory_.at(name).write(array.encode());
}

Arrays PlacedCall::outputs() const {
  Arrays result = call_.outputs;
  for (auto& [name, array] : result) {
    if (!array.decode(memory_.at(name).download<std::byte>())) {
      throw std::runtime_error(fmt::format("memory outside '{}' was written", name));
    }
  }
  return result;
}

Arrays run(const Runtime& runtime, const Call& call, Device device) {
  const PlacedCall placed(call, device);
  kernel_of(runtime, call)(placed.arguments());
  return placed.outputs();
}

std::string difference(const Arrays& a, const Arrays& b) {
  for (const auto& [name, array] : a) {
    const std::vector<double>& other = b.at(name).values;
    if (other.empty() ||
        std::memcmp(array.values.data(), other.data(), other.size() * sizeof(double)) == 0) {
      continue;
    }
    const std::string where = mismatch(array, other);
    return fmt::format("{}: {}", name, where.empty() ? "the sign of a zero or a NaN" : where);
  }
  return {};
}

int failures_in(const std::vector<Case>& cases, int sampling) {
  struct Task {
    const Lowering* lowering;
    const Case* of;
    /// Made by the first task that needs it, and freed after the last.
    std::shared_future<Problem> problem;
  };
  std::vector<Task> tasks;
  for (const Case& one : cases) {
    std::map<Kind, std::shared_future<Problem>> problems;
    for (const Lowering& lowering : Lowering::with_scheduled()) {
      const bool is_slow = lowering.older_level > 0 || !lowering.scheduled_for.empty();
      if (is_slow && (&one - cases.data()) % sampling != 0) continue;
      std::shared_future<Problem>& problem = problems[lowering.kind];
      if (!problem.valid()) problem = std::async(std::launch::deferred, one.make, lowering.kind);
      tasks.push_back({&lowering, &one, problem});
    }
  }
  std::atomic<std::size_t> next = 0;
  std::atomic<int> failures = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < tasks.size(); i = next++) {
      const Task task = std::move(tasks[i]);
      std::string verdict;
      try {
        verdict = attempt(*task.lowering, task.of->name, task.problem.get());
      } catch (const std::exception& error) {
        verdict = error.what();
      }
      if (verdict.empty()) continue;
      ++failures;
      say(*task.lowering, task.of->name, verdict);
    }
  };
  // A GPU's lowerings wait for one oracle, so more threads than cores keep the cores busy.
  std::vector<std::thread> threads(runtime::cpu::available_threads() * 3 / 2);
  for (std::thread& thread : threads) thread = std::thread(work);
  for (std::thread& thread : threads) thread.join();
  return failures;
}

}  // namespace kiln::test
