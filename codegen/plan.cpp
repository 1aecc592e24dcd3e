#include "codegen/plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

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
      if (op.code == ir::Opcode::scratch) plan_.scratch.push_back(scratch_of(op));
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

  [[nodiscard]] ScratchPlan scratch_of(const ir::Op& op) const {
    const ir::Parameter& tensor = kernel_.parameters[op.parameter];
    ScratchPlan scratch{words_.at(tensor.value), tensor.type.dtype, words_of(op.operands)};
    bool is_reached = false;
    for (const ir::Stage& stage : program_.stages) {
      if (std::ranges::count(stage.member_inputs, tensor.value) == 0) continue;
      if (!std::exchange(is_reached, true)) scratch.first = stage.number;
      scratch.last = stage.number;
    }
    return scratch;
  }

  [[nodiscard]] bool spans_list(const ir::Stage& stage) const {
    const auto writes_shared = [&](const ir::Op& op) {
      return op.code == ir::Opcode::write && op.parameter >= 0 &&
             !kernel_.parameters[op.parameter].per_member;
    };
    return !stage.totals.empty() || stage.has_checks() ||
           std::ranges::any_of(stage.body.ops,
                               [&](const ir::Op& op) { return contains(op, writes_shared); });
  }

  [[nodiscard]] Launch launch_of(const ir::Stage& stage) const {
    Launch launch{.function = fmt::format("{}_{}{}", kernel_.name,
                                          stage.has_checks() ? "checks" : "stage", stage.number),
                  .number = stage.number,
                  .shared = words_of(stage.shared_inputs),
                  .member = words_of(stage.member_inputs),
                  .words_per_chunk = stage.words_per_chunk,
                  .spans_list = spans_list(stage)};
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

void repeat_launch(const Launch& original, Launch& launch) {
  Launch own = std::exchange(launch, original);
  launch.number = own.number;
  launch.shared = std::move(own.shared);
  launch.member = std::move(own.member);
  launch.count = own.count;
  launch.maps.clear();
}

}  // namespace kiln::codegen
