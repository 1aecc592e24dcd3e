#include "src/runtime/engine.hpp"

#include "src/runtime/options.hpp"

namespace kiln::runtime {

Engine::Engine(Options given) : options(expand_paths(std::move(given))) {
  options.bundles_in_memory.clear();
  messages.say_warnings();
}

Engine::~Engine() {
  try {
    if (const auto failure = devices.take_failure()) messages.say("kiln: warning: " + *failure);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the host's handler may throw, and this cannot.
  }
}

}  // namespace kiln::runtime
