// From a kernel to a cache entry, with one runtime's settings. It needs no device.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "cache/entry.hpp"
#include "codegen/compile.hpp"
#include "ir/specialization.hpp"
#include "kiln/kiln.hpp"

namespace kiln::runtime {

/// What one binary is compiled from.
struct Compilation {
  const ir::Kernel& kernel;
  /// With the facts about the target that a tiled kernel may ask for.
  ir::Specialization specialization;
  codegen::Target target;

  [[nodiscard]] cache::Key key() const;
  /// Runs the passes and the back end, but no compiler.
  [[nodiscard]] codegen::Generated generate() const;
  /// The reports of the grids in `entry`, which was compiled from an equal Compilation. They are
  /// made anew, since text in another file or with other comments has the same key.
  [[nodiscard]] std::vector<codegen::GridReport> explain(const cache::Entry& entry) const;
};

class Compiler {
 public:
  explicit Compiler(const Options& options) : options_(options) {}

  /// Throws Error if KILN_LOWER_AS does not suit the target.
  [[nodiscard]] Compilation aim(const ir::Kernel& kernel, ir::Specialization specialization,
                                const codegen::Target& target) const;
  /// `driver_version` is that of the driver which must load the binary, or 0.
  [[nodiscard]] codegen::Toolchain toolchain(int driver_version = 0) const {
    return {options_.libnvrtc, options_.libllvm, driver_version};
  }

  /// An entry that lacks only its key. Equal compilations and compilers give equal entries.
  [[nodiscard]] cache::Entry build(const Compilation& compilation, int driver_version = 0) const;
  /// The same for a cache, so it is counted and notes how long it took.
  cache::Entry compile(const Compilation& compilation, int driver_version = 0);
  [[nodiscard]] std::uint64_t compiles() const { return compiles_; }

 private:
  const Options& options_;
  std::atomic<std::uint64_t> compiles_ = 0;
};

}  // namespace kiln::runtime
