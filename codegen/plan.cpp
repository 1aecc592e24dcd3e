#include "codegen/plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

namespace kiln::codegen {
namespace {

using ir::Value;

std::set<Value> exported_values(const ir::Program& program) {
  std::set<Value> values;
  for (const ir::Stage& stage : program.stages) {
    values.insert(stage.shared_inputs.begin(), stage.shared_inputs.end());
    values.insert(stage.member_inputs.begin(), stage.member_inputs.end());
    if (stage.is_parallel()) {
      values.insert(stage.parallel_op().operands.begin(), stage.parallel_op().operands.end());
    }
  }
  for (const ir::Op& op : program.kernel.body.ops) {
    if (op.code == ir::Opcode::scratch) values.insert(op.operands.begin(), op.operands.end());
  }
  return values;
}

class Planner {
 public:
  explicit Planner(const ir::Program& program) : program_(program), kernel_(program.kernel) {}

  Plan run() {
    plan_.host = compile_host_program(kernel_);
    plan_.slots = program_.slots;
    lay_out_record();
    for (const ir::Op& op : kernel_.body.ops) {
      if (op.code != ir::Opcode::scratch) continue;
      const ir::Parameter& tensor = kernel_.parameters[op.parameter];
      plan_.scratch.push_back({words_.at(tensor.value), tensor.type.dtype, words_of(op.operands)});
    }
    for (const ir::Stage& stage : program_.stages) plan_.launches.push_back(launch_of(stage));
    return std::move(plan_);
  }

 private:
  void lay_out_record() {
    std::set<Value> values = exported_values(program_);
    for (const ir::Input& input : kernel_.inputs) {
      if (values.erase(input.value) > 0) plan_.inputs.push_back(input);
    }
    plan_.computed.assign(values.begin(), values.end());
    for (const Value value : plan_.computed) words_.emplace(value, words_.size());
    for (const ir::Input& input : plan_.inputs) words_.emplace(input.value, words_.size());
  }

  [[nodiscard]] std::vector<Word> words_of(const std::vector<Value>& values) const {
    std::vector<Word> words(values.size());
    std::transform(values.begin(), values.end(), words.begin(),
                   [&](Value value) { return words_.at(value); });
    return words;
  }

  [[nodiscard]] Launch launch_of(const ir::Stage& stage) const {
    Launch launch{.function = fmt::format("{}_{}{}", kernel_.name,
                                          stage.has_checks() ? "checks" : "stage", stage.number),
                  .number = stage.number,
                  .shared = words_of(stage.shared_inputs),
                  .member = words_of(stage.member_inputs),
                  .words_per_chunk = stage.words_per_chunk};
    if (stage.is_parallel()) launch.count = words_.at(stage.parallel_op().operands[0]);
    for (const ir::Total& total : stage.totals) {
      launch.totals.push_back({total.combiner, kernel_.dtype(total.value)});
      launch.partials = words_.at(stage.partials);
      launch.partial_count = words_.at(stage.partial_count);
    }
    for (const ir::Op* check : stage.checks()) {
      Requirement& requirement = launch.checks.emplace_back(requirement_of(kernel_, *check));
      requirement.format.insert(0, kernel_.name + ": ");
    }
    return launch;
  }

  const ir::Program& program_;
  const ir::Kernel& kernel_;
  Plan plan_;
  std::map<Value, Word> words_;
};

}  // namespace

Plan make_plan(const ir::Program& program) { return Planner(program).run(); }

}  // namespace kiln::codegen
