#include "codegen/compile.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "codegen/cpu/emit.hpp"
#include "codegen/cpu/llvm.hpp"
#include "codegen/cuda/emit.hpp"
#include "codegen/cuda/nvrtc.hpp"

namespace kiln::codegen {
namespace {

void emit_for_cpu(const ir::Program& program, const Target& target, Generated& generated) {
  generated.source = cpu::emit(program, target, generated.plan);
  for (std::size_t i = 0; i < program.stages.size(); ++i) {
    if (!program.stages[i].is_grid() || program.stages[i].repetition) continue;
    const Launch& launch = generated.plan.launches[i];
    generated.grids.push_back({.function = launch.function,
                               .location = program.stages[i].parallel_op().location,
                               .back_end = "CPU",
                               .threads = launch.threads,
                               .shared_bytes = static_cast<int>(launch.local_bytes)});
  }
}

Built build_with_llvm(std::string_view source, const Target& target, const Toolchain& toolchain,
                      bool want_assembly) {
  const Llvm& llvm = Llvm::open(toolchain.libllvm);
  Llvm::Output output = llvm.compile(source, target, want_assembly);
  return {std::move(output.image),
          std::move(output.assembly),
          {{"toolchain", "LLVM " + llvm.version()}}};
}

void emit_for_cuda(const ir::Program& program, const Target& /*target*/, Generated& generated) {
  generated.source = cuda::emit(program, generated.plan, generated.grids);
}

Built build_with_nvrtc(std::string_view source, const Target& target, const Toolchain& toolchain,
                       bool want_assembly) {
  const Nvrtc& nvrtc = Nvrtc::open(toolchain.libnvrtc, toolchain.driver_version, target.sm());
  Nvrtc::Output output = nvrtc.compile(source, target, want_assembly);
  std::map<std::string, Resources> resources = resources_in(output.log);
  const auto largest = [&](int Resources::* figure) {
    int most = 0;
    for (const auto& [function, each] : resources) most = std::max(most, each.*figure);
    return std::to_string(most);
  };
  const bool is_serialized = std::ranges::any_of(
      resources, [](const auto& each) { return !each.second.serialization.empty(); });
  std::string compiler = "NVRTC " + nvrtc.version();
  if (output.architecture != target.name()) compiler += ", for " + output.architecture;
  return {std::move(output.cubin),
          std::move(output.ptx),
          {{"toolchain", compiler},
           {"registers", largest(&Resources::registers)},
           {"spill_bytes", largest(&Resources::spill_bytes)},
           {"static_shared_bytes", largest(&Resources::static_shared_bytes)},
           {"serialized_wgmma", is_serialized ? "true" : "false"}},
          std::move(resources)};
}

void complete_for_cuda(Generated& generated, Built& built, const Target& target) {
  std::int64_t shared_bytes = 0;
  std::set<std::string> reported;
  for (Launch& launch : generated.plan.launches) {
    shared_bytes = std::max(shared_bytes, launch.local_bytes);
    const auto found = built.resources.find(launch.function);
    if (found == built.resources.end()) continue;
    Resources& resources = found->second;
    resources.occupancy = occupancy_of(resources, launch.threads,
                                       static_cast<int>(launch.local_bytes), target.features());
    launch.occupancy = std::max(resources.occupancy, 1);
    const auto grid = std::ranges::find(generated.grids, launch.function, &GridReport::function);
    if (grid != generated.grids.end() && reported.insert(launch.function).second)
      add_resources(*grid, resources);
  }
  built.notes.emplace_back("dynamic_shared_bytes", std::to_string(shared_bytes));
  if (generated.grids.empty()) return;
  const bool uses_wgmma = std::ranges::any_of(generated.grids, [](const GridReport& grid) {
    return grid.back_end.find("wgmma") != std::string::npos;
  });
  built.notes.emplace_back("lowering", uses_wgmma ? "sm_90a" : "portable");
}

struct BackEnd {
  void (*emit)(const ir::Program&, const Target&, Generated&);
  Built (*build)(std::string_view, const Target&, const Toolchain&, bool);
  /// These two are null for a back end that lacks the step.
  void (*complete)(Generated&, Built&, const Target&) = nullptr;
  std::string (*scheduled_text)(const ir::Program&) = nullptr;
};

const BackEnd& back_end_for(const Target& target) {
  // In the order of Target::Kind.
  static constexpr std::array back_ends{
      BackEnd{emit_for_cpu, build_with_llvm},
      BackEnd{emit_for_cuda, build_with_nvrtc, complete_for_cuda, cuda::scheduled_text},
  };
  return back_ends.at(static_cast<std::size_t>(target.kind));
}

}  // namespace

Generated generate(const ir::Program& program, const Target& target) {
  Generated result{make_plan(program)};
  back_end_for(target).emit(program, target, result);
  return result;
}

std::optional<std::string> scheduled_text(const ir::Program& program, const Target& target) {
  const auto print = back_end_for(target).scheduled_text;
  return print != nullptr ? std::optional(print(program)) : std::nullopt;
}

Built build(std::string_view source, const Target& target, const Toolchain& toolchain,
            bool want_assembly) {
  return back_end_for(target).build(source, target, toolchain, want_assembly);
}

Built finish(Generated& generated, const Target& target, const Toolchain& toolchain) {
  Built built;
  if (!generated.plan.launches.empty()) built = build(generated.source, target, toolchain);
  if (const auto complete = back_end_for(target).complete) complete(generated, built, target);
  return built;
}

}  // namespace kiln::codegen
