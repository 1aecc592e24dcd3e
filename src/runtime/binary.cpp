#include "src/runtime/binary.hpp"

#include <algorithm>
#include <atomic>
#include <bit>

#include "kiln/detail/internal_error.hpp"
#include "src/runtime/interrupt.hpp"

namespace kiln::runtime {
namespace {

std::uint64_t next_serial() {
  static std::atomic<std::uint64_t> count = 0;
  return ++count;
}

bool uses_workspace(const codegen::Plan& plan) {
  return plan.slots > 0 || !plan.scratch.empty() ||
         std::any_of(plan.launches.begin(), plan.launches.end(), [](const codegen::Launch& launch) {
           return launch.words_per_chunk > 0 || launch.has_counter || !launch.checks.empty();
         });
}

}  // namespace

Binary::Binary(const cache::Entry& entry, int strided_rank, const OpenDevice& device,
               std::vector<std::string> warnings)
    : plan_(codegen::deserialize(entry.plan)),
      serial_(next_serial()),
      needs_workspace_(uses_workspace(plan_)),
      strided_rank_(strided_rank),
      warnings_(std::move(warnings)) {
  for (const codegen::Instruction& instruction : plan_.host.instructions) {
    evaluators_.push_back(
        ir::evaluator(instruction.code, instruction.operand_dtype, instruction.result_dtype));
  }
  for (const codegen::Launch& launch : plan_.launches) {
    detail::expect(
        !launch.is_parallel() || std::has_single_bit(static_cast<std::uint64_t>(launch.chunk)),
        "a launch's chunk is not a power of two");
  }
  if (plan_.launches.empty()) return;
  code_ = device.load(entry.binary);
  static_cast<void>(functions(device.describe().id));
}

bool Binary::has_checks() const {
  return std::ranges::any_of(plan_.launches,
                             [](const codegen::Launch& launch) { return !launch.checks.empty(); });
}

std::vector<LoadedFunction> Binary::functions(Device device) const {
  std::vector<LoadedFunction> result;
  for (const codegen::Launch& launch : plan_.launches)
    result.push_back(code_->function(launch, device.index));
  return result;
}

std::optional<std::string> Binary::compute(std::uint64_t* registers) const {
  const std::vector<codegen::Instruction>& instructions = plan_.host.instructions;
  std::uint16_t jumps = 0;
  for (std::size_t next = 0; next < instructions.size();) {
    const ir::Evaluator evaluate = evaluators_[next];
    const codegen::Instruction& now = instructions[next++];
    if (evaluate != nullptr) {
      registers[now.result] = evaluate(registers[now.a], registers[now.b], registers[now.c]);
    } else if (now.code == ir::Opcode::constant) {
      registers[now.result] = now.literal;
    } else if (registers[now.a] == 0 && now.code == ir::Opcode::branch) {
      next = now.literal;
      if (++jumps == 0) throw_if_interrupted();
    } else if (registers[now.a] == 0) {
      const codegen::Requirement& failed = plan_.host.requirements[now.literal];
      std::vector<ir::Scalar> values(failed.values.size());
      for (std::size_t i = 0; i < values.size(); ++i)
        values[i] = {failed.dtypes[i], registers[failed.values[i]]};
      return ir::format_message(failed.format, values);
    }
  }
  return std::nullopt;
}

}  // namespace kiln::runtime
