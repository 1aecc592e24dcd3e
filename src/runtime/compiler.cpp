#include "src/runtime/compiler.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "ir/passes/pipeline.hpp"
#include "src/runtime/grid_notes.hpp"
#include "src/signature/key.hpp"

namespace kiln::runtime {

cache::Key Compilation::key() const { return signature::key_of(kernel, specialization, target); }

codegen::Generated Compilation::generate() const {
  return codegen::generate(ir::lower(kernel, specialization), target);
}

std::vector<codegen::GridReport> Compilation::explain(const cache::Entry& entry) const {
  std::vector<codegen::GridReport> grids = generate().grids;
  const NotedGrids stored(entry.notes);
  for (const codegen::GridReport& noted : stored.grids()) {
    const auto grid = std::ranges::find(grids, noted.function, &codegen::GridReport::function);
    if (grid != grids.end() && noted.resources) add_resources(*grid, *noted.resources);
  }
  return grids;
}

Compilation Compiler::aim(const ir::Kernel& kernel, ir::Specialization specialization,
                          const codegen::Target& target) const {
  if (kernel.is_tiled() && target.max_shared_memory() > 0) {
    const codegen::Target model =
        options_.lower_as.empty() ? target : codegen::Target::parse(options_.lower_as);
    if (!target.runs_source_of(model)) {
      throw Error(fmt::format("KILN_LOWER_AS is {}, whose code {} cannot run", model.name(),
                              target.name()));
    }
    specialization.sm = model.sm();
    specialization.has_wgmma = model.features().has_wgmma;
    specialization.shared_bytes =
        static_cast<int>(std::min(model.max_shared_memory(), target.max_shared_memory()));
  }
  return {kernel, std::move(specialization), target};
}

cache::Entry Compiler::build(const Compilation& compilation, int driver_version) const {
  codegen::Generated generated = compilation.generate();
  codegen::Built built = codegen::finish(generated, compilation.target, toolchain(driver_version));
  cache::Entry entry{.plan = serialize(generated.plan),
                     .source = std::move(generated.source),
                     .binary = std::move(built.binary)};
  for (const auto& [name, value] : built.notes) entry.notes.push_back({name, value});
  for (const codegen::GridReport& grid : generated.grids) add_grid_notes(grid, entry.notes);
  return entry;
}

cache::Entry Compiler::compile(const Compilation& compilation, int driver_version) {
  const auto start = std::chrono::steady_clock::now();
  cache::Entry entry = build(compilation, driver_version);
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  ++compiles_;
  entry.notes.push_back({"compile_ms", fmt::format("{:.1f}", took.count())});
  return entry;
}

}  // namespace kiln::runtime
