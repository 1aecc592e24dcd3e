#include "src/runtime/binary.hpp"

#include <algorithm>
#include <atomic>
#include <bit>

#include "kiln/detail/internal_error.hpp"

namespace kiln::runtime {
namespace {

std::uint64_t next_serial() {
  static std::atomic<std::uint64_t> count = 0;
  return ++count;
}

bool uses_workspace(const codegen::Plan& plan) {
  return plan.slots > 0 || !plan.scratch.empty() ||
         std::any_of(plan.launches.begin(), plan.launches.end(), [](const codegen::Launch& launch) {
           return launch.words_per_chunk > 0 || launch.has_counter;
         });
}

}  // namespace

Binary::Binary(const cache::Entry& entry, int strided_rank, const cuda::Driver* driver, int device)
    : plan_(codegen::deserialize(entry.plan)),
      serial_(next_serial()),
      needs_workspace_(uses_workspace(plan_)),
      strided_rank_(strided_rank) {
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
  if (driver != nullptr) {
    module_.emplace(*driver, entry.binary);
  } else {
    image_.emplace(entry.binary);
  }
  static_cast<void>(functions(device));
}

std::vector<void*> Binary::functions(int device) const {
  std::vector<void*> result;
  for (const codegen::Launch& launch : plan_.launches) {
    if (module_) result.push_back(module_->function(launch.function, device, launch.local_bytes));
    if (image_) result.push_back(image_->function(launch.function));
  }
  return result;
}

std::optional<std::string> Binary::compute(std::uint64_t* registers) const {
  const std::vector<codegen::Instruction>& instructions = plan_.host.instructions;
  for (std::size_t next = 0; next < instructions.size();) {
    const ir::Evaluator evaluate = evaluators_[next];
    const codegen::Instruction& now = instructions[next++];
    if (evaluate != nullptr) {
      registers[now.result] = evaluate(registers[now.a], registers[now.b], registers[now.c]);
    } else if (now.code == ir::Opcode::constant) {
      registers[now.result] = now.literal;
    } else if (registers[now.a] == 0 && now.code == ir::Opcode::branch) {
      next = now.literal;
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
