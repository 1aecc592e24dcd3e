#include "codegen/cpu/emit.hpp"

#include "codegen/cpu/each.hpp"
#include "codegen/cpu/tiles/amx.hpp"
#include "codegen/cpu/tiles/grid.hpp"
#include "ir/reduction.hpp"

namespace kiln::codegen::cpu {
namespace {

void unpack(const std::vector<ir::Value>& values, const std::vector<Word>& words, Statements& code,
            Function& f) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    code.bind(values[i],
              load(f, code.type(values[i]), advance(f, "%record", DType::u64, integer(words[i]))));
  }
}

std::string heading_of(const Launch& launch) {
  return fmt::format(
      "@{}(ptr noalias %record, ptr noalias %local, i64 %first, i64 %end, ptr %failure, "
      "ptr %should_stop)",
      launch.function);
}

/// Calls the original's function, with this launch's words where that one looks for its own.
std::string emit_repetition(const Launch& original, Launch& launch, std::size_t record_size) {
  std::string body = fmt::format("  %moved = alloca [{} x i64]\n", record_size);
  for (const auto words : {&Launch::shared, &Launch::member}) {
    for (std::size_t i = 0; i < (launch.*words).size(); ++i) {
      body += fmt::format(
          "  %from{0} = getelementptr i64, ptr %record, i64 {0}\n"
          "  %word{0} = load i64, ptr %from{0}\n"
          "  %to{0} = getelementptr i64, ptr %moved, i64 {1}\n"
          "  store i64 %word{0}, ptr %to{0}\n",
          (launch.*words)[i], (original.*words)[i]);
    }
  }
  std::string name = launch.function;
  repeat_launch(original, launch);
  launch.function = std::move(name);
  return fmt::format(
      "define void {} nounwind {{\n{}  call void @{}(ptr %moved, ptr %local, i64 %first, i64 %end, "
      "ptr %failure, ptr %should_stop) noinline\n  ret void\n}}\n",
      heading_of(launch), body, original.function);
}

std::string emit_stage(const ir::Kernel& kernel, const ir::Stage& stage, const Target& target,
                       Launch& launch, std::set<std::string>& declarations) {
  const int lanes = stage.is_parallel() && !stage.is_grid() ? target.vector_bits() / 32 : 0;
  const ir::Dependences dependences(kernel, stage.body);
  Function f(declarations);
  Statements code(kernel, stage, dependences, f, lanes);
  unpack(stage.shared_inputs, launch.shared, code, f);
  unpack(stage.member_inputs, launch.member, code, f);
  for (const ir::Total& total : stage.totals) {
    const std::string word =
        pointer_to(f, code.get(stage.partials), DType::u64, integer(total.index));
    code.bind(total.value, load(f, code.type(total.value), word));
  }
  for (const ir::Op& op : stage.body.ops) {
    if (!is_stage(op)) code.emit(op);
  }
  if (stage.is_grid()) {
    launch.chunk = 1;
    launch.local_bytes = emit_grid(kernel, stage.parallel_op(), target, code, f);
  } else if (stage.is_parallel()) {
    launch.chunk = ir::reduction_chunk;
    launch.local_bytes = emit_each(stage, dependences, code, f, lanes);
  }
  return f.finish(heading_of(launch));
}

}  // namespace

std::string emit(const ir::Program& program, const Target& target, Plan& plan) {
  std::set<std::string> declarations;
  std::string text;
  for (std::size_t i = 0; i < program.stages.size(); ++i) {
    const ir::Stage& stage = program.stages[i];
    if (stage.repetition) {
      const Launch& original = plan.launches[stage.repetition->original];
      text += emit_repetition(original, plan.launches[i], plan.record_size()) + "\n";
      continue;
    }
    text += emit_stage(program.kernel, stage, target, plan.launches[i], declarations) + "\n";
    plan.uses_amx |= stage.is_grid() && uses_amx(program.kernel, stage.parallel_op(), target);
  }
  return text + fmt::format("{}\n", fmt::join(declarations, "\n"));
}

}  // namespace kiln::codegen::cpu
