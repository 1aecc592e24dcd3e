#include "tests/tiles/harness.hpp"

#include <fmt/format.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "src/runtime/cpu/thread_pool.hpp"
#include "src/runtime/engine.hpp"
#include "src/runtime/loaded_kernel.hpp"
#include "tests/support/compilers.hpp"

namespace kiln::test {
namespace {

using Kind = Backend::Kind;

void say(const Lowering& lowering, const Case& of, std::string_view what) {
  fmt::print("{}: {}: {}\n", lowering.name, of.name, what.substr(0, what.find('\n')));
  std::fflush(stdout);
}

std::string attempt(const Lowering& lowering, const Case& of,
                    const std::shared_future<Problem>& made) {
  const Problem& problem = made.get();
  const Kernel kernel = kernel_of(lowering.runtime, problem.call);
  const PlacedCall placed(problem.call, lowering.device());
  kernel.prepare(placed.arguments());
  const auto launch = [&] {
    // A fault spoils the whole context. Taking turns makes the guilty case the first to report it.
    static std::mutex gpu;
    std::unique_lock turn(gpu, std::defer_lock);
    if (lowering.kind == Kind::gpu) turn.lock();
    if (lowering.options.log) say(lowering, of, "running");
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

}  // namespace

const std::vector<Lowering>& Lowering::all() {
  static const std::vector<Lowering> lowerings = [] {
    std::vector<Lowering> result;
    const char* chosen = std::getenv("KILN_TEST_LOWERINGS");
    const auto add = [&](const char* name, Kind kind, const char* lower_as, int level = 0) {
      if (chosen != nullptr && std::strstr(chosen, name) == nullptr) {
        return fmt::print("skipped: every run on {}: KILN_TEST_LOWERINGS leaves it out\n", name);
      }
      Options options = Options::from_environment();
      options.cache_dir.clear();
      options.interpret = kind == Kind::interpreter;
      options.lower_as = lower_as;
      if (!options.log) options.on_message = [](std::string_view /*that there is no cache*/) {};
      result.push_back({name, kind, options, level});
    };
    if (Backend::has_gpu()) {
      add("GPU", Kind::gpu, "");
      const auto& driver = runtime::cuda::Driver::open(Options::from_environment().libcuda);
      const int sm = driver.device(0).target.sm();
      if (sm > 86) add("sm_86", Kind::gpu, "sm_86");
      if (sm > 80) add("sm_80", Kind::gpu, "sm_80");
    }
    const codegen::Target host = codegen::Target::host_cpu();
    if (const std::string why = why_no_compiler(host); why.empty()) {
      add("CPU", Kind::cpu, "");
      if (host.level > 3) add("x86-64-v3", Kind::cpu, "", 3);
      if (host.level > 2) add("x86-64-v2", Kind::cpu, "", 2);
    } else {
      fmt::print("skipped: every run on the CPU: {}\n", why.substr(0, why.find('\n')));
    }
    add("interpreter", Kind::interpreter, "");
    return result;
  }();
  return lowerings;
}

Runtime Lowering::fresh_runtime() const {
  Runtime fresh(options);
  if (older_level > 0) {
    runtime::Access::of(fresh.kernel("softmax")).engine().use_cpu_target({.level = older_level});
  }
  return fresh;
}

Kernel kernel_of(const Runtime& runtime, const Call& call) {
  const bool is_text = call.kernel.find('{') != std::string::npos;
  return is_text ? runtime.parse(call.kernel) : runtime.kernel(call.kernel);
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
    for (const Lowering& lowering : Lowering::all()) {
      if (lowering.older_level > 0 && (&one - cases.data()) % sampling != 0) continue;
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
        verdict = attempt(*task.lowering, *task.of, task.problem);
      } catch (const std::exception& error) {
        verdict = error.what();
      }
      if (verdict.empty()) continue;
      ++failures;
      say(*task.lowering, *task.of, verdict);
    }
  };
  // A GPU's lowerings wait for one oracle, so more threads than cores keep the cores busy.
  std::vector<std::thread> threads(runtime::cpu::available_threads() * 3 / 2);
  for (std::thread& thread : threads) thread = std::thread(work);
  for (std::thread& thread : threads) thread.join();
  return failures;
}

}  // namespace kiln::test
