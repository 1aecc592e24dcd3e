#include "src/runtime/compile_entry.hpp"

#include <algorithm>

#include "ir/passes/pipeline.hpp"

namespace kiln::runtime {

cache::Entry compile_entry(const ir::Kernel& kernel, const ir::Specialization& specialization,
                           const codegen::Target& target, const codegen::Toolchain& toolchain) {
  codegen::Generated generated = codegen::generate(ir::lower(kernel, specialization), target);
  const std::vector<codegen::Launch>& launches = generated.plan.launches;
  codegen::Built built;
  if (!launches.empty()) built = codegen::build(generated.source, target, toolchain);
  cache::Entry entry{.plan = serialize(generated.plan),
                     .source = std::move(generated.source),
                     .binary = std::move(built.binary)};
  for (const auto& [name, value] : built.notes) entry.notes.push_back({name, value});
  if (target.kind != codegen::Target::Kind::cuda) return entry;

  std::int64_t shared_bytes = 0;
  bool has_maps = false;
  for (const codegen::Launch& launch : launches) {
    shared_bytes = std::max(shared_bytes, launch.local_bytes);
    has_maps |= !launch.maps.empty();
  }
  entry.notes.push_back({"dynamic_shared_bytes", std::to_string(shared_bytes)});
  if (kernel.is_tiled()) entry.notes.push_back({"lowering", has_maps ? "sm_90a" : "portable"});
  return entry;
}

}  // namespace kiln::runtime
