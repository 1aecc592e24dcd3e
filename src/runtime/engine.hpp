// What the kernels of one Runtime share: settings, counters, and binaries by key.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "cache/remote.hpp"
#include "cache/store.hpp"
#include "codegen/compile.hpp"
#include "ir/specialization.hpp"
#include "kiln/kiln.hpp"
#include "src/runtime/binary.hpp"
#include "src/runtime/counter.hpp"
#include "src/runtime/deploy/bundles.hpp"
#include "src/runtime/recompiles.hpp"
#include "src/runtime/tune/winner.hpp"

namespace kiln::runtime {

class Engine {
 public:
  /// Opens the bundles. One that is unusable is a warning, or an Error if compiling is forbidden.
  explicit Engine(Options options);

  [[nodiscard]] const Options& options() const { return options_; }
  /// Opens it on first use. Throws DeviceError.
  const cuda::Driver& driver() {
    const cuda::Driver* opened = driver_.load(std::memory_order_acquire);
    return opened != nullptr ? *opened : open_driver();
  }
  /// Lets a test run the code of an older CPU level. It must come before the first call.
  void use_cpu_target(codegen::Target target) { cpu_target_ = target; }

  /// From memory, or else searched for once however many threads ask. It lives as long as the
  /// engine.
  const Binary& binary(const ir::Kernel& kernel, const ir::Specialization& specialization,
                       Device device);
  /// Fills the caches and loads nothing. Throws Error if the entry cannot be stored on disk.
  cache::Lookup precompile(const ir::Kernel& kernel, const ir::Specialization& specialization,
                           const codegen::Target& target);
  /// Adds the facts about the target that a tiled kernel is compiled for.
  [[nodiscard]] ir::Specialization aim(const ir::Kernel& kernel, ir::Specialization specialization,
                                       const codegen::Target& target) const;
  [[nodiscard]] codegen::Toolchain toolchain(const cuda::Driver* for_driver) const;

  [[nodiscard]] codegen::Target target_of(Device device);
  /// As tuning tells devices apart. It starts with the target, as in "sm_90a NVIDIA H200".
  [[nodiscard]] std::string name_of_device(Device device);

  /// What tuning has found for this call's key and device, in the cache folder or else in a bundle.
  tune::Winners winners(const ir::Kernel& kernel, const ir::Specialization& specialization,
                        Device device);
  /// Of the entry that holds them, for a device of that name.
  [[nodiscard]] cache::Key key_of_winners(const ir::Kernel& kernel,
                                          const ir::Specialization& specialization,
                                          const codegen::Target& target,
                                          const std::string& device) const;
  /// Adds to those in the cache folder, or replaces them. Throws Error if it cannot.
  void keep_winners(const ir::Kernel& kernel, const ir::Specialization& specialization,
                    const codegen::Target& target, const std::string& device,
                    const tune::Winners& winners);

  void count_launches(std::uint64_t count) { launches_.add(count); }
  [[nodiscard]] Stats stats() const { return {compiles_, disk_hits_, launches_.total()}; }

  /// Gives one line to the host, or to standard error.
  void say(std::string_view line) const;
  /// Says it unless this engine has said it before.
  void warn_once(const std::string& warning);

 private:
  class Search;

  struct Slot {
    std::mutex mutex;
    std::unique_ptr<Binary> binary;
  };

  const cuda::Driver& open_driver();

  const Binary& find_binary(const ir::Kernel& kernel, const ir::Specialization& specialization,
                            Device device);
  Slot& slot_of(const cache::Key& key);
  cache::Entry compile(const ir::Kernel& kernel, const ir::Specialization& specialization,
                       const codegen::Target& target, const cuda::Driver* for_driver);
  /// Adds the request, with `more` words, to the file that KILN_RECORD names.
  void record(const ir::Kernel& kernel, const ir::Specialization& specialization,
              std::string_view more = {});
  void count_compile(const ir::Kernel& kernel, const cache::Key& key);
  void for_each_loaded_key(const std::function<void(const cache::Key&)>& visit);
  /// "lion(p: f32[*], ...) for sm_90a, entry ID"
  static std::string describe_entry(const cache::Key& key);

  /// A handler may call Kiln, so a warning that arises under a lock waits for `say_warnings`. An
  /// empty one is none.
  void leave_warning(std::string_view warning);
  void say_warnings();

  Options options_;
  std::mutex mutex_;
  std::vector<std::string> warnings_;
  std::size_t warnings_said_ = 0;
  std::map<std::vector<std::string>, Slot> slots_;
  std::vector<cache::Key> loaded_keys_;
  Recompiles recompiles_;

  deploy::Bundles bundles_;
  cache::Store store_;
  std::optional<cache::Remote> remote_;
  std::optional<codegen::Target> cpu_target_;
  std::atomic<const cuda::Driver*> driver_ = nullptr;
  std::atomic<std::uint64_t> compiles_ = 0, disk_hits_ = 0;
  Counter launches_;
};

}  // namespace kiln::runtime
