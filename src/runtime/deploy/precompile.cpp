#include "src/runtime/deploy/precompile.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

#include "cache/bundle.hpp"
#include "ir/settings.hpp"
#include "src/runtime/cpu/thread_pool.hpp"
#include "src/runtime/search.hpp"
#include "src/signature/fallback.hpp"
#include "src/signature/key.hpp"
#include "src/signature/request.hpp"

namespace kiln::runtime::deploy {
namespace {

using codegen::Target;

struct Task {
  const Request* request;
  ir::Specialization specialization;
  Target target;
  Build::Made made;
  /// What tuning chose. A later Kiln may lack those settings, so like a fallback it may fail.
  std::string choices;
  cache::Entry entry;
  std::string failure;

  [[nodiscard]] bool may_fail() const { return made.is_fallback || !choices.empty(); }
  [[nodiscard]] ir::Kernel kernel() const {
    const ir::Kernel& untuned = request->kernel->ir;
    return choices.empty() ? untuned : with_choices(untuned, ir::choices_from(choices));
  }
};

/// Visits what was tuned on a device of one of the targets.
void for_each_tuning(const Manifest& manifest, const std::vector<Target>& targets,
                     const std::function<void(const Request&, const Target&,
                                              const std::string& device, const Winners&)>& visit) {
  for (const auto& [line, request] : manifest.requests()) {
    for (const auto& [device, winners] : request.winners) {
      const auto target = std::ranges::find_if(targets, [&name = device](const Target& each) {
        return name.starts_with(each.name() + " ");
      });
      if (target != targets.end()) visit(request, *target, device, winners);
    }
  }
}

cache::Key key_of_tuning(const Engine& engine, const Request& request, const Target& target,
                         const std::string& device) {
  return key_of_winners(
      engine.compiler.aim(request.kernel->ir, request.specialization, target).key(), device);
}

/// What is asked for comes first, so that a mistake in it shows early.
std::vector<Task> list_tasks(const Manifest& manifest, std::vector<Target> targets,
                             bool has_fallbacks) {
  std::vector<Task> tasks;
  std::set<std::pair<Target, std::string>> listed;
  const auto add = [&](const Request& request, const ir::Specialization& wanted, bool is_fallback) {
    for (const Target& target : targets) {
      ir::Specialization specialization = wanted;
      for (ir::Specialization::Argument& argument : specialization.arguments) {
        // The CPU reads a 0-d tensor as it would a number.
        if (argument.on_device && !target.has_own_memory()) argument = {.is_present = true};
      }
      const NamedKernel& kernel = *request.kernel;
      const std::string line = kernel.reference + signature::to_words(kernel.ir, specialization);
      if (!listed.emplace(target, line).second) continue;
      tasks.push_back({&request, specialization, target, {"", target.name(), line, is_fallback}});
    }
  };
  for (const auto& [line, request] : manifest.requests())
    add(request, request.specialization, false);
  for_each_tuning(
      manifest, targets,
      [&](const Request& request, const Target& target, const std::string& /*device*/,
          const Winners& winners) {
        const NamedKernel& kernel = *request.kernel;
        for (const auto& [shapes, choices] : winners) {
          const std::string line =
              fmt::format("{}{} with {}", kernel.reference,
                          signature::to_words(kernel.ir, request.specialization), choices);
          if (!listed.emplace(target, line).second) continue;
          tasks.push_back(
              {&request, request.specialization, target, {"", target.name(), line}, choices});
        }
      });
  if (!has_fallbacks) return tasks;
  targets.push_back(Target::baseline_cpu());
  for (const auto& [line, request] : manifest.requests()) {
    for (const auto& other :
         signature::with_fallbacks(request.kernel->ir, request.specialization)) {
      add(request, other, true);
    }
  }
  return tasks;
}

Build run_tasks(std::vector<Task>& tasks, const BuildOptions& options,
                const std::function<void(Task&)>& work) {
  std::atomic<std::size_t> next = 0;
  std::mutex progress;
  std::size_t done = 0;
  const auto take_tasks = [&] {
    for (std::size_t i = next++; i < tasks.size(); i = next++) {
      try {
        work(tasks[i]);
      } catch (const std::exception& error) {
        tasks[i].failure = error.what();
        if (!tasks[i].may_fail()) next = tasks.size();
      }
      const std::lock_guard lock(progress);
      if (options.on_progress) options.on_progress(++done, tasks.size());
    }
  };
  if (options.on_progress) options.on_progress(0, tasks.size());
  {
    // Tasks differ much in length, so each thread takes one at a time.
    const std::size_t jobs = options.jobs > 0 ? options.jobs : cpu::available_threads();
    std::vector<std::jthread> threads;
    while (threads.size() + 1 < std::min(jobs, tasks.size())) threads.emplace_back(take_tasks);
    take_tasks();
  }

  Build build;
  std::set<std::string_view> failures;
  for (const Task& task : tasks) {
    const std::string what = fmt::format("{} for {}", task.made.request, task.made.target);
    if (task.failure.empty()) {
      build.entries.push_back(task.made);
    } else if (!task.may_fail()) {
      throw Error(fmt::format("{}: cannot build {}: {}", task.request->place, what, task.failure));
    } else if (failures.insert(task.failure).second) {
      build.warnings.push_back(fmt::format("the {} {} is left out, with any that fail alike: {}",
                                           task.made.is_fallback ? "fallback" : "tuned", what,
                                           task.failure));
    }
  }
  return build;
}

}  // namespace

Build fill_cache(const Options& options, const Manifest& manifest, const BuildOptions& build) {
  Engine engine(options);
  std::vector<Task> tasks = list_tasks(manifest, build.targets, false);
  Build result = run_tasks(tasks, build, [&](Task& task) {
    const ir::Kernel kernel = task.kernel();
    const cache::Lookup lookup =
        cache_binary(engine, engine.compiler.aim(kernel, task.specialization, task.target));
    task.made.id = lookup.entry.key.id();
    task.made.was_cached = lookup.was_cached;
  });
  for_each_tuning(manifest, build.targets,
                  [&](const Request& request, const Target& target, const std::string& device,
                      const Winners& winners) {
                    keep_winners(engine.caches.folder,
                                 key_of_tuning(engine, request, target, device), winners);
                  });
  return result;
}

Build build_bundle(const Options& options, const Manifest& manifest, const BuildOptions& build) {
  const Engine engine(options);
  std::vector<Task> tasks = list_tasks(manifest, build.targets, !build.is_exact);
  Build result = run_tasks(tasks, build, [&](Task& task) {
    const ir::Kernel kernel = task.kernel();
    const Compilation compilation = engine.compiler.aim(kernel, task.specialization, task.target);
    task.entry = engine.compiler.build(compilation);
    task.entry.key = compilation.key();
    task.made.id = task.entry.key.id();
  });

  // Texts that differ only in comments give one key, and the first of them in order is kept.
  std::vector<cache::Entry> entries;
  std::set<std::string> ids, targets;
  for (Task& task : tasks) {
    if (task.failure.empty() && ids.insert(task.made.id).second)
      entries.push_back(std::move(task.entry));
  }
  for_each_tuning(manifest, build.targets,
                  [&](const Request& request, const Target& target, const std::string& device,
                      const Winners& winners) {
                    const cache::Key key = key_of_tuning(engine, request, target, device);
                    if (ids.insert(key.id()).second) entries.push_back(entry_of(key, winners));
                  });
  std::erase_if(result.entries, [&](const Build::Made& made) { return ids.erase(made.id) == 0; });
  for (const Target& target : build.targets) targets.insert(target.name());
  std::vector<cache::Field> notes{{"kiln", std::string(version())},
                                  {"compiler", signature::compiler_digest()},
                                  {"targets", fmt::format("{}", fmt::join(targets, " "))},
                                  {"exact", build.is_exact ? "true" : "false"}};
  if (!options.lower_as.empty()) notes.push_back({"lowered as", options.lower_as});
  result.bundle = cache::encode_bundle(notes, manifest.text(), entries);
  return result;
}

}  // namespace kiln::runtime::deploy
