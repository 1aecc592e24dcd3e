// Compiles a manifest's requests for any targets, on several threads and with no device.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "codegen/target.hpp"
#include "kiln/kiln.hpp"
#include "src/runtime/deploy/manifest.hpp"

namespace kiln::runtime::deploy {

struct BuildOptions {
  std::vector<codegen::Target> targets;
  /// Leaves a bundle without other lengths, general layouts and baseline CPU code.
  bool is_exact = false;
  /// 0 for as many as the process may use.
  int jobs = 0;
  /// Called by one thread at a time.
  std::function<void(std::size_t done, std::size_t total)> on_progress;
};

struct Build {
  struct Made {
    std::string id, target, request;
    bool is_fallback = false, was_cached = false;
  };

  std::vector<Made> entries;
  /// About fallbacks that could not be compiled.
  std::vector<std::string> warnings;
  std::string bundle;
};

/// Both throw Error, with the request's place, for the first request that does not compile.
Build fill_cache(const Options& options, const Manifest& manifest, const BuildOptions& build);
/// Reads no cache, whose entries may come from another version of NVRTC or LLVM.
Build build_bundle(const Options& options, const Manifest& manifest, const BuildOptions& build);

}  // namespace kiln::runtime::deploy
