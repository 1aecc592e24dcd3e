// What the kernels of one Runtime share.
#pragma once

#include "kiln/kiln.hpp"
#include "src/runtime/binaries.hpp"
#include "src/runtime/caches.hpp"
#include "src/runtime/compiler.hpp"
#include "src/runtime/counter.hpp"
#include "src/runtime/deploy/recorder.hpp"
#include "src/runtime/devices.hpp"
#include "src/runtime/messages.hpp"
#include "src/runtime/recompiles.hpp"

namespace kiln::runtime {

class Engine {
 public:
  explicit Engine(Options given);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  /// Warns of a failed check that no call has raised.
  ~Engine();

  [[nodiscard]] Stats stats() const { return {compiler.compiles(), caches.hits, launches.total()}; }

  Options options;
  Messages messages{options};
  Devices devices{options};
  Compiler compiler{options};
  Caches caches{options, messages};
  deploy::Recorder recorder{options.record, messages};
  Binaries binaries;
  Recompiles recompiles;
  Counter launches;
};

}  // namespace kiln::runtime
