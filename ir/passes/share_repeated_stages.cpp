#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "ir/passes/definitions.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

/// A stage with its values and its tensors numbered in order of appearance.
class Outline {
 public:
  Outline(const Kernel& kernel, const Definitions& host, const Stage& stage) : body_(stage.body) {
    renumber(body_);
    for (const Value value : values_) {
      value_kinds_.emplace_back(kernel.dtype(value), kernel.shape(value),
                                std::ranges::count(stage.member_inputs, value) > 0,
                                host.is_positive(value));
    }
    for (const int parameter : tensors_) {
      const Parameter& tensor = kernel.parameters[parameter];
      tensor_kinds_.emplace_back(tensor.kind, tensor.type.dtype, tensor.rank(), tensor.per_member);
    }
  }

  [[nodiscard]] bool matches(const Outline& other) const {
    return value_kinds_ == other.value_kinds_ && tensor_kinds_ == other.tensor_kinds_ &&
           body_ == other.body_;
  }

  /// What stands here where the original has those.
  [[nodiscard]] std::vector<Value> counterparts(const Outline& original,
                                                std::vector<Value> values) const {
    for (Value& value : values) value = values_[original.numbers_.at(value)];
    return values;
  }

  [[nodiscard]] std::map<int, int> tensors_for(const Outline& original) const {
    std::map<int, int> tensors;
    for (std::size_t i = 0; i < tensors_.size(); ++i) tensors[original.tensors_[i]] = tensors_[i];
    return tensors;
  }

 private:
  void renumber(std::vector<Value>& values) {
    for (Value& value : values) {
      const auto [known, is_new] = numbers_.try_emplace(value, static_cast<Value>(values_.size()));
      if (is_new) values_.push_back(value);
      value = known->second;
    }
  }

  void renumber(Block& block) {
    renumber(block.arguments);
    for (Op& op : block.ops) {
      op.location = {};
      renumber(op.operands);
      for (Block& inner : op.blocks) renumber(inner);
      renumber(op.results);
      if (op.parameter < 0) continue;
      if (std::ranges::count(tensors_, op.parameter) == 0) tensors_.push_back(op.parameter);
      op.parameter = static_cast<int>(std::ranges::find(tensors_, op.parameter) - tensors_.begin());
    }
    renumber(block.yields);
  }

  Block body_;
  std::vector<Value> values_;
  std::map<Value, Value> numbers_;
  std::vector<int> tensors_;
  /// What a back end may learn of each from outside the stage.
  std::vector<std::tuple<DType, Shape, bool, bool>> value_kinds_;
  std::vector<std::tuple<Parameter::Kind, DType, std::size_t, bool>> tensor_kinds_;
};

}  // namespace

Program share_repeated_stages(Program program) {
  const Definitions host(program.kernel);
  std::vector<std::pair<std::size_t, Outline>> originals;
  for (std::size_t i = 0; i < program.stages.size(); ++i) {
    Stage& stage = program.stages[i];
    // The stages after a check test its verdict, and those before it need not.
    if (stage.has_checks()) originals.clear();
    if (!stage.is_parallel() || stage.has_checks() || stage.words_per_chunk > 0) continue;
    Outline outline(program.kernel, host, stage);
    const auto found = std::ranges::find_if(
        originals, [&](const auto& original) { return outline.matches(original.second); });
    if (found == originals.end()) {
      originals.emplace_back(i, std::move(outline));
      continue;
    }
    const auto& [index, original] = *found;
    stage.shared_inputs = outline.counterparts(original, program.stages[index].shared_inputs);
    stage.member_inputs = outline.counterparts(original, program.stages[index].member_inputs);
    stage.repetition = Repetition{index, outline.tensors_for(original)};
  }
  return program;
}

}  // namespace kiln::ir
