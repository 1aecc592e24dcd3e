#include "codegen/cuda/resources.hpp"

#include <algorithm>
#include <charconv>
#include <vector>

#include "codegen/multiples.hpp"

namespace kiln::codegen {
namespace {

bool mentions(std::string_view line, std::string_view part) {
  return line.find(part) != std::string_view::npos;
}

/// Raises `value` to the number that stands right before `unit`, if the line has one.
void read_figure(std::string_view line, std::string_view unit, int& value) {
  const std::size_t end = line.find(unit);
  if (end == std::string_view::npos) return;
  const std::size_t start = line.substr(0, end).find_last_not_of("0123456789") + 1;
  int figure = 0;
  std::from_chars(line.data() + start, line.data() + end, figure);
  value = std::max(value, figure);
}

/// The NAME in "function 'NAME'", or else nothing.
std::string function_named_in(std::string_view line) {
  constexpr std::string_view opening = "function '";
  if (!mentions(line, opening)) return {};
  line.remove_prefix(line.find(opening) + opening.size());
  return std::string(line.substr(0, line.find('\'')));
}

}  // namespace

std::map<std::string, Resources> resources_in(std::string_view log) {
  std::map<std::string, Resources> kernels;
  std::vector<std::string_view> serializations;
  // The functions that a kernel calls are listed under it, and count as part of it.
  Resources* current = nullptr;
  while (!log.empty()) {
    const std::string_view line = log.substr(0, log.find('\n'));
    log.remove_prefix(std::min(log.size(), line.size() + 1));
    if (mentions(line, "Compiling entry function")) {
      current = &kernels[function_named_in(line)];
    } else if (mentions(line, "Potential Performance Loss") || mentions(line, "is injected")) {
      serializations.push_back(line);
    } else if (current != nullptr) {
      read_figure(line, " registers", current->registers);
      read_figure(line, " bytes spill stores", current->spill_bytes);
      read_figure(line, " bytes stack frame", current->stack_bytes);
      read_figure(line, " bytes smem", current->static_shared_bytes);
    }
  }
  for (std::string_view line : serializations) {
    const std::string named = function_named_in(line);
    if (mentions(line, ") ")) line.remove_prefix(line.find(") ") + 2);
    for (auto& [name, resources] : kernels) {
      // One that names no kernel may be about any of them.
      if (resources.serialization.empty() && (name == named || !kernels.contains(named)))
        resources.serialization = line;
    }
  }
  return kernels;
}

int occupancy_of(const Resources& resources, int threads, int shared_bytes,
                 const GpuFeatures& gpu) {
  // Each of a processor's four schedulers has its own registers, and gives them out by the warp.
  constexpr int warp = 32, schedulers = 4, register_unit = 256, shared_unit = 128;
  const int warps = std::max(ceil_div(threads, warp), 1);
  const int warp_registers = round_up(std::max(resources.registers, 1) * warp, register_unit);
  const int warps_with_registers =
      gpu.registers_per_processor / schedulers / warp_registers * schedulers;
  // The driver keeps some shared memory for itself in each block.
  const int reserved = gpu.shared_bytes_per_processor - gpu.shared_bytes_per_block;
  const int block_bytes =
      round_up(std::max(shared_bytes + resources.static_shared_bytes + reserved, 1), shared_unit);
  return std::min({gpu.blocks_per_processor, gpu.threads_per_processor / warp / warps,
                   warps_with_registers / warps, gpu.shared_bytes_per_processor / block_bytes});
}

}  // namespace kiln::codegen
