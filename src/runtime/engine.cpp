#include "src/runtime/engine.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "cache/append.hpp"
#include "src/kernels/library.hpp"
#include "src/runtime/compile_entry.hpp"
#include "src/runtime/deploy/kernel_text.hpp"
#include "src/runtime/deploy/manifest_line.hpp"
#include "src/runtime/search.hpp"
#include "src/signature/key.hpp"
#include "src/signature/request.hpp"

namespace kiln::runtime {

Engine::Engine(Options options)
    : options_(std::move(options)),
      bundles_(options_.interpret ? Options() : options_,
               [this](const std::string& problem) {
                 if (!options_.compile) throw Error(problem);
                 leave_warning(problem);
               }),
      store_({.folder = options_.cache_dir,
              .max_bytes = options_.cache_max_size,
              .max_entries = options_.cache_max_entries,
              .warn = [this](std::string_view warning) { leave_warning(warning); },
              .is_shared = options_.cache_shared}) {
  options_.bundles_in_memory.clear();
  // The host may change its working folder later.
  std::error_code error;
  if (auto path = std::filesystem::absolute(options_.record, error); !error) options_.record = path;
  if (!options_.remote_cache.empty()) remote_.emplace(options_.remote_cache, store_.options().warn);
  say_warnings();
}

const cuda::Driver& Engine::open_driver() {
  return *(driver_ = &cuda::Driver::open(options_.libcuda));
}

void Engine::say(std::string_view line) const {
  if (options_.on_message) return options_.on_message(line);
  const std::string text = fmt::format("{}\n", line);
  std::fwrite(text.data(), 1, text.size(), stderr);
}

void Engine::warn_once(const std::string& warning) {
  leave_warning(warning);
  say_warnings();
}

void Engine::leave_warning(std::string_view warning) {
  const std::lock_guard lock(mutex_);
  if (!warning.empty() && std::ranges::count(warnings_, warning) == 0)
    warnings_.emplace_back(warning);
}

void Engine::say_warnings() {
  for (std::unique_lock lock(mutex_); warnings_said_ < warnings_.size(); lock.lock()) {
    const std::string line = "kiln: warning: " + warnings_[warnings_said_++];
    lock.unlock();
    say(line);
  }
}

codegen::Toolchain Engine::toolchain(const cuda::Driver* for_driver) const {
  return {options_.libnvrtc, options_.libllvm, for_driver != nullptr ? for_driver->version() : 0};
}

codegen::Target Engine::target_of(Device device) {
  if (device.kind == Device::Kind::cuda) return driver().device(device.index).target;
  return cpu_target_ ? *cpu_target_ : codegen::Target::host_cpu();
}

ir::Specialization Engine::aim(const ir::Kernel& kernel, ir::Specialization specialization,
                               const codegen::Target& target) const {
  if (target.kind != codegen::Target::Kind::cuda || !kernel.is_tiled()) return specialization;
  const codegen::Target model =
      options_.lower_as.empty() ? target : codegen::Target::parse(options_.lower_as);
  if (model.kind != target.kind || model.sm() > target.sm() ||
      (model.sm() == 90 && model != target)) {
    throw Error(
        fmt::format("KILN_LOWER_AS is {}, whose code {} cannot run", model.name(), target.name()));
  }
  specialization.sm = model.sm();
  specialization.shared_bytes =
      static_cast<int>(std::min(model.max_shared_memory(), target.max_shared_memory()));
  return specialization;
}

Engine::Slot& Engine::slot_of(const cache::Key& key) {
  std::vector<std::string> whole;
  for (const auto& [name, value] : key.fields) whole.insert(whole.end(), {name, value});
  const std::lock_guard lock(mutex_);
  return slots_[whole];
}

cache::Entry Engine::compile(const ir::Kernel& kernel, const ir::Specialization& specialization,
                             const codegen::Target& target, const cuda::Driver* for_driver) {
  const auto start = std::chrono::steady_clock::now();
  cache::Entry entry = compile_entry(kernel, specialization, target, toolchain(for_driver));
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  ++compiles_;
  entry.notes.push_back({"compile_ms", fmt::format("{:.1f}", took.count())});
  return entry;
}

void Engine::record(const ir::Kernel& kernel, const ir::Specialization& specialization,
                    std::string_view more) {
  if (options_.record.empty()) return;
  const auto text = deploy::KernelText::of(kernel, kernels::module_text);
  std::vector<std::string> lines;
  if (!text.files.empty()) lines.push_back(deploy::recorded(text.definition()));
  lines.push_back(deploy::recorded(
      fmt::format("{}{}{}", text.reference(), signature::to_words(kernel, specialization), more)));
  try {
    cache::append_new_lines(options_.record, deploy::manifest_heading, lines);
  } catch (const Error& error) {
    leave_warning(fmt::format("KILN_RECORD will lack some kernels: {}", error.what()));
  }
}

void Engine::count_compile(const ir::Kernel& kernel, const cache::Key& key) {
  std::unique_lock lock(mutex_);
  const std::string warning = recompiles_.count(kernel, key);
  lock.unlock();
  leave_warning(warning);
}

void Engine::for_each_loaded_key(const std::function<void(const cache::Key&)>& visit) {
  const std::lock_guard lock(mutex_);
  std::ranges::for_each(loaded_keys_, visit);
}

std::string Engine::describe_entry(const cache::Key& key) {
  std::vector<std::string> arguments;
  for (const auto& [name, value] : key.fields) {
    if (!name.starts_with(signature::argument_prefix)) continue;
    arguments.push_back(
        fmt::format("{}: {}", name.substr(signature::argument_prefix.size()), value));
  }
  return fmt::format("{}({}) for {}, entry {}", value_of(key.fields, "kernel"),
                     fmt::join(arguments, ", "), value_of(key.fields, "target"), key.id());
}

const Binary& Engine::binary(const ir::Kernel& kernel, const ir::Specialization& specialization,
                             Device device) {
  const Binary& best = find_binary(kernel, specialization, device);
  if (!best.plan().uses_amx || codegen::request_amx()) return best;
  warn_once(
      "Linux refused this process AMX, as it does if a thread has a small sigaltstack; kernels "
      "run as on x86-64-v4");
  // The refusal has lowered the host's level, and so changed the key.
  return find_binary(kernel, specialization, device);
}

const Binary& Engine::find_binary(const ir::Kernel& kernel,
                                  const ir::Specialization& specialization, Device device) {
  const cuda::Driver* gpu = device.kind == Device::Kind::cuda ? &driver() : nullptr;
  Search search(*this, kernel, specialization, gpu, device.index);
  Slot& slot = slot_of(search.key());
  try {
    const std::lock_guard slot_lock(slot.mutex);
    if (slot.binary) return *slot.binary;
    slot.binary = search.run();
    const std::lock_guard lock(mutex_);
    loaded_keys_.push_back(search.key());
  } catch (const Error&) {
    say_warnings();
    throw;
  }
  say_warnings();
  if (options_.log) say("kiln: " + search.account());
  return *slot.binary;
}

cache::Lookup Engine::precompile(const ir::Kernel& kernel, const ir::Specialization& specialization,
                                 const codegen::Target& target) {
  if (options_.cache_dir.empty())
    throw Error("there is no cache folder to fill; set KILN_CACHE_DIR");
  const ir::Specialization aimed = aim(kernel, specialization, target);
  cache::StoreOptions silent = store_.options();
  silent.warn = [](std::string_view /*fault*/) {};
  cache::Lookup lookup = cache::Store(silent).get(
      signature::key_of(kernel, aimed, target), [](const cache::Entry&) { return true; },
      [&] { return compile(kernel, aimed, target, nullptr); });
  if (!lookup.fault.empty()) throw Error(lookup.fault);
  if (lookup.was_cached) ++disk_hits_;
  if (remote_) remote_->put(lookup.entry);
  say_warnings();
  if (options_.log) {
    say(fmt::format("kiln: {} {}", lookup.was_cached ? "loaded" : "compiled",
                    describe_entry(lookup.entry.key)));
  }
  return lookup;
}

}  // namespace kiln::runtime
